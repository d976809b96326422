"""The Containerfile's image, built by `make dist`. Its base is a stand-in, so no registry is needed."""

import ast
import shlex
import ssl
import sys

from tests.support.checkout import call, commit_working_tree, make
from tests.support.requirements import require_program, require_root, require_tool
from tests.tools.table import BASE_IMAGE

NAME, TAG = "localhost/gpuyard", "test"
_BASE = "localhost/base:1"
_BUILD_OPTIONS = ("--pull=never", "--isolation=chroot", "--layers=false")
# podman keeps its images and its state in the test's folder, and its mounts end with each call.
_PODMAN = """#!/bin/sh
exec unshare --mount sh -ec 'mount --bind "$0/lib" /var/lib; mount --bind "$0/run" /run
exec podman --cgroup-manager=cgroupfs --events-backend=none "$@"' {folder} "$@"
"""


class ContainerfileImage:
    def __init__(self, folder):
        require_root()
        require_program("podman")
        base = require_tool(BASE_IMAGE) / "base.tar"
        self._folder, self._podman = folder, folder / "podman"
        for name in ("empty", "lib", "run", "source"):
            (folder / name).mkdir()
        self._podman.write_text(_PODMAN.format(folder=shlex.quote(str(folder))))
        self._podman.chmod(0o755)
        self.source = commit_working_tree(folder / "source")
        call(self._podman, "import", "--change=ENV PATH=/usr/bin", base, _BASE)
        options = [f"--build-arg=BASE={_BASE}", *_BUILD_OPTIONS, *self._reach_the_index()]
        variables = {"ENGINE": self._podman, "IMAGE": f"{NAME}:{TAG}", "IMAGE_ARGS": shlex.join(options)}
        make(self.source, "dist", *(f"{name}={value}" for name, value in variables.items()))

    def _reach_the_index(self):
        """Options that let the build's pip use this machine's index and trust what it trusts."""
        lines = call(sys.executable, "-m", "pip", "config", "list").splitlines()
        pairs = (line.split("=", 1) for line in lines)
        own = {key.rpartition(".")[2]: ast.literal_eval(value) for key, value in pairs}
        kept = [f"{key} = {own[key]}" for key in ("index-url", "proxy", "trusted-host") if key in own]
        (self._folder / "pip.conf").write_text("\n".join(["[global]", "cert = /etc/trusted.pem", *kept]))
        trusted = (
            own.get("cert") or ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
        )
        return [
            f"--volume={self._folder}/pip.conf:/etc/pip.conf:ro",
            f"--volume={trusted}:/etc/trusted.pem:ro",
        ]

    def run(self, command):
        """As a step of a further build, which unlike `podman run` needs no cgroups."""
        recipe = f"FROM {NAME}:{TAG}\nRUN {command}\n"
        return call(self._podman, "build", *_BUILD_OPTIONS, "--file=-", self._folder / "empty", input=recipe)
