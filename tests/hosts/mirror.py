"""A signed apt mirror, behind a password, with stand-ins for the vendors' packages."""

import base64
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PASSWORD = "s3cr3t-p@ss"
KERNEL = os.uname().release
# The last one has a libcuda that computes nothing.
DRIVERS = {"580.95.05": "", "590.44": "", "620.10.01": "", "595.71.05": "idle"}

_STAND_INS = Path(__file__).with_name("stand_ins")
_CUDA = Path(__file__).parents[1] / "support/cuda_stand_in.c"
_LIBRARIES = "usr/lib/x86_64-linux-gnu"


def build_package(folder, name, version, files=None, **fields):
    """`files` maps a path to its content: text, bytes, or a file to copy. All are made executable."""
    tree = folder / f".{name}"
    control = {
        "Package": name,
        "Version": version,
        "Architecture": "amd64",
        "Maintainer": "gpuyard",
        **fields,
    }
    lines = "".join(f"{key}: {value}\n" for key, value in {**control, "Description": "a stand-in"}.items())
    for path, content in {"DEBIAN/control": lines, **(files or {})}.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        data = content.read_bytes() if isinstance(content, Path) else content
        (tree / path).write_bytes(data.encode() if isinstance(data, str) else data)
        (tree / path).chmod(0o755)
    package = folder / f"{name}_{version}_all.deb"
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, package], check=True, capture_output=True)
    shutil.rmtree(tree)
    return package


def _compiled(scratch, source, *options):
    command = ["gcc", "-x", "c", "-fPIC", "-o", scratch / "out", *options, "-"]
    subprocess.run(command, input=source.encode(), check=True)
    return (scratch / "out").read_bytes()


def _driver(folder, version, fault):
    about = f'const char about[] __attribute__((section(".modinfo"))) = "version={version}\\0license=Dual MIT/GPL";'
    files = {
        f"{_LIBRARIES}/libnvidia-ml.so.{version}": _compiled(
            folder, "", "-shared", "-Wl,-soname,libnvidia-ml.so.1"
        ),
        f"{_LIBRARIES}/libcuda.so.1": _compiled(folder, _CUDA.read_text(), "-shared", f'-DFAULT="{fault}"'),
        f"usr/lib/modules/{KERNEL}/updates/nvidia.ko": _compiled(folder, about, "-c"),
        f"usr/lib/modules/{KERNEL}/modules.dep": "updates/nvidia.ko:\n",
        "usr/bin/nvidia-smi": _STAND_INS / "nvidia-smi",
        "DEBIAN/triggers": "activate-noawait ldconfig\n",
    }
    build_package(folder, "libnvidia-compute", f"{version}-1", files)
    name = "nvidia-open-580" if version.startswith("580") else "nvidia-open"
    build_package(folder, name, f"{version}-1", Depends=f"libnvidia-compute (= {version}-1)")
    unit = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
    build_package(
        folder,
        "nvidia-fabricmanager",
        f"{version}-1",
        {"usr/lib/systemd/system/nvidia-fabricmanager.service": unit},
    )
    build_package(folder, "libnvidia-nscq", f"{version}-1")


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        expected = "Basic " + base64.b64encode(f"team:{PASSWORD}".encode()).decode()
        if self.path.startswith("/debian") or self.headers["Authorization"] == expected:
            self.server.before_answering(self.path)
            super().do_GET()
        else:
            self.send_error(401)

    def log_message(self, *_):
        pass


class Mirror:
    def __init__(self, folder):
        self.folder = folder
        self._gpg = ["gpg", "--batch", "--quiet", "--homedir", str(folder / ".gpg")]
        (folder / ".gpg").mkdir(mode=0o700)
        self._run(*self._gpg, "--passphrase", "", "--quick-generate-key", "mirror", "ed25519", "sign")
        cuda, toolkit, debian = (
            folder / path for path in ("cuda/debian12/x86_64", "toolkit/stable/deb/amd64", "debian")
        )
        for each in (cuda, toolkit, debian):
            each.mkdir(parents=True)
        for version, fault in DRIVERS.items():
            _driver(cuda, version, fault)
        key = self._run(*self._gpg, "--export")
        build_package(cuda, "cuda-keyring", "1.1-1", {"usr/share/keyrings/cuda-archive-keyring.gpg": key})
        (folder / "toolkit/gpgkey").write_bytes(self._run(*self._gpg, "--export", "--armor"))
        build_package(
            toolkit, "nvidia-container-toolkit", "1.18.0-1", {"usr/bin/nvidia-ctk": _STAND_INS / "nvidia-ctk"}
        )
        for name in ("dkms", "gcc", "make", f"linux-headers-{KERNEL}".lower(), "linux-headers-amd64"):
            build_package(debian, name, "1.0")
        for each in (cuda, toolkit, debian):
            self.index(each)
            self.sign(each)
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.server.before_answering = lambda path: None
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.address = f"127.0.0.1:{self.server.server_port}"
        self.url = f"http://team:{PASSWORD.replace('@', '%40')}@{self.address}"

    def index(self, folder):
        (folder / "Packages").write_bytes(self._run("apt-ftparchive", "packages", ".", cwd=folder))

    def sign(self, folder):
        release = self._run("apt-ftparchive", "release", ".", cwd=folder)
        (folder / "InRelease").write_bytes(self._run(*self._gpg, "--clearsign", input=release))
        self._run("gpgconf", "--homedir", self.folder / ".gpg", "--kill", "all")

    def _run(self, *command, **options):
        return subprocess.run(command, check=True, capture_output=True, **options).stdout

    def settings(self):
        return f'[mirrors]\nnvidia = "{self.url}/cuda"\nnvidia_toolkit = "{self.url}/toolkit"\n'
