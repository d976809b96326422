"""Gathering programs and images from a stand-in for upstream."""

import re
import subprocess

import pytest

from gpuyard.bundle import download
from gpuyard.bundle.contents import PROGRAMS
from gpuyard.bundle.download import SHA256
from gpuyard.bundle.registry import Reference
from gpuyard.bundle.upstream import RELEASES, UpstreamBundle
from gpuyard.common.errors import GpuyardError
from gpuyard.spec.schema import Mirrors
from tests.bundle.images import read_image
from tests.bundle.upstream import LOGIN
from tests.support.requirements import require_tool
from tests.tools.table import CONDA

PAUSE = "registry.k8s.io/pause:3.10.1"


def path_of(upstream, ending):
    return next(path for path in upstream.files if path.endswith(ending))


def test_each_part_is_fetched_once_for_the_architecture_that_is_asked_for(upstream, from_upstream):
    bundle = from_upstream()
    assert upstream.requests == []
    bundle.fetch(["aarch64"], print)
    upstream.requests.clear()

    again = from_upstream()
    for name in PROGRAMS:
        assert subprocess.check_output(again.program(name, "aarch64"), text=True) == f"{name} for arm64\n"
    for name in again.contents.images:
        found, config, files = read_image(again.image(name, "aarch64"))
        assert (found, config["architecture"], files["about"][-5:]) == (name, "arm64", b"arm64")
    assert upstream.requests == []


def test_the_images_are_those_that_kubeadm_asks_for():
    kubeadm = require_tool(CONDA) / "bin/kubeadm"
    version = subprocess.check_output([kubeadm, "version", "-o", "short"], text=True).strip()
    asked = subprocess.check_output([kubeadm, "config", "images", "list", "--kubernetes-version", version])
    images = UpstreamBundle(Mirrors(), version[1:]).contents.images
    assert {name for name in images if not name.startswith("localhost/")} == set(asked.decode().split())


def test_the_pins_are_whole():
    assert RELEASES["default_kubernetes"] in RELEASES["kubernetes"]
    for key in ("containerd", "runc", "cni_plugins"):
        assert all(SHA256.fullmatch(RELEASES[key][each]) for each in UpstreamBundle.architectures)


@pytest.mark.parametrize(
    ("ending", "program"),
    [("amd64/kubelet", "kubelet"), ("runc.amd64", "runc"), ("linux-amd64.tar.gz", "helm")],
)
def test_a_changed_download_is_refused_and_not_kept(upstream, from_upstream, ending, program):
    path = path_of(upstream, ending)
    original, upstream.files[path] = upstream.files[path], b"something else"
    with pytest.raises(GpuyardError, match=r"has the SHA-256 \w+, not \w+, and is not used"):
        from_upstream().program(program, "x86_64")
    upstream.files[path] = original
    assert program.encode() in from_upstream().program(program, "x86_64").read_bytes()


def test_a_transfer_that_breaks_is_tried_again(upstream, from_upstream):
    upstream.cut_short += [path_of(upstream, "amd64/kubelet")] * 2
    assert b"kubelet for amd64" in from_upstream().program("kubelet", "x86_64").read_bytes()


@pytest.mark.parametrize("kind", ["/storage/", "/v2/library/python/manifests/sha256:"])
def test_an_image_that_does_not_match_its_digests_is_refused(upstream, from_upstream, kind):
    for path in [path for path in upstream.files if path.startswith(kind)]:
        upstream.files[path] += b" "
    bundle = from_upstream()
    with pytest.raises(GpuyardError, match="is not used"):
        bundle.image(bundle.contents.job_image, "x86_64")


def test_a_private_image_needs_the_login_which_no_message_shows(upstream, from_upstream):
    upstream.publish_image("private/model", "1")
    name = "docker.io/private/model:1"

    def pull(login):
        registries = {"docker.io": upstream.url.replace("//", f"//{login}")}
        return from_upstream(images=["private/model:1"], registries=registries).image(name, "x86_64")

    for login in ("", "team:wr0ng@"):
        with pytest.raises(GpuyardError, match=re.escape("[mirrors.registries]")) as refusal:
            pull(login)
        assert "wr0ng" not in str(refusal.value)
    assert read_image(pull(f"{LOGIN}@"))[2] == {"about": b"private/model:1 for amd64"}


def test_what_upstream_lacks_is_named(upstream, from_upstream):
    upstream.publish_image("pause", "3.10.1", machines=["amd64"])
    with pytest.raises(GpuyardError, match=f"{PAUSE} is not published for aarch64"):
        from_upstream().image(PAUSE, "aarch64")
    with pytest.raises(GpuyardError, match=r"v1\.34\.99/.* answers 404 Not Found; check the name or version"):
        from_upstream("1.34.99").program("kubeadm", "x86_64")
    with pytest.raises(GpuyardError, match=r"installs Kubernetes 1\.34, .* and not 1\.20"):
        from_upstream("1.20")
    upstream.files["/v2/pause/manifests/3.10.1"] = b"<html>Sign in to the guest network</html>"
    with pytest.raises(GpuyardError, match="is not an image"):
        from_upstream().image(PAUSE, "x86_64")


def test_a_server_that_is_down_is_named_without_its_password(upstream, from_upstream):
    upstream.close()
    with pytest.raises(GpuyardError, match=r"can't download http://\*\*\*@.*or use --bundle"):
        from_upstream(helm=upstream.url.replace("//", f"//{LOGIN}@")).helm()


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("pytorch/pytorch:2.5.1-cuda12.4", "docker.io/pytorch/pytorch:2.5.1-cuda12.4"),
        ("nvcr.io/nvidia/pytorch:25.01-py3", "nvcr.io/nvidia/pytorch:25.01-py3"),
        ("registry:5000/a", "registry:5000/a:latest"),
        ("localhost/a:1", "localhost/a:1"),
        (f"a:1@sha256:{'0' * 64}", f"docker.io/library/a@sha256:{'0' * 64}"),
    ],
)
def test_an_image_gets_the_name_that_containerd_looks_for(typed, name):
    assert str(Reference.parse(typed)) == name


@pytest.mark.parametrize("typed", ["", "https://nvcr.io/a", "a b", "Upper", "a/../b", "a:1\n"])
def test_what_is_no_name_of_an_image_is_refused(typed):
    with pytest.raises(GpuyardError, match="is not the name of an image"):
        Reference.parse(typed)


@pytest.mark.parametrize("proxy", ["ftp://127.0.0.1:1", "http://127.0.0.1:port"])
def test_a_proxy_that_cant_be_used_is_named(from_upstream, monkeypatch, proxy):
    monkeypatch.setattr(download, "_client", download._client.__wrapped__)
    monkeypatch.setenv("all_proxy", proxy)
    with pytest.raises(GpuyardError, match="ALL_PROXY can't be used"):
        from_upstream().helm()
