"""`gpuyard bundle` where there is a network, then `up --bundle` in the room, where there is none."""

import mmap
import shutil
import subprocess

import pytest
import tomlkit

from gpuyard.bundle import upstream as product
from gpuyard.bundle.registry import Reference
from gpuyard.bundle.stored import open_bundle
from gpuyard.cli.bundle import bundle as gpuyard_bundle
from gpuyard.spec.schema import Mirrors
from tests.bundle.upstream import Upstream
from tests.cluster.demo import QUEUE_SETTINGS, run_jobs
from tests.cluster.driver import build_driver_packages
from tests.hosts.mirror import Mirror
from tests.support.requirements import require_program
from tests.tools.table import TESTS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one lab at a time"), pytest.mark.timeout(1200)]


@pytest.fixture
def upstream(bundle, monkeypatch):
    """It serves the test bundle's parts under upstream's names, and gpuyard's pins are theirs."""
    parts, served = open_bundle(bundle), Upstream()
    local = parts.contents
    tags = {"etcd": local.etcd_tag, "coredns": local.coredns_tag, "pause": local.pause_tag}
    releases = {product.RELEASES["default_kubernetes"]: {"patch": local.kubernetes, **tags}}
    monkeypatch.setitem(product.RELEASES, "kubernetes", releases)
    pinned = served.publish_programs(
        local, lambda name, _: parts.program(name, "x86_64").read_bytes(), ["x86_64"]
    )
    for key, checksums in pinned.items():
        monkeypatch.setitem(product.RELEASES, key, {"version": getattr(local, key), **checksums})
    base = served.publish_archive("library/python", "3", parts.image(local.job_image, "x86_64"))
    monkeypatch.setattr(product, "BASE_IMAGE", f"docker.io/library/python:3@{base}")
    for own, name in zip(local.images, product.UpstreamBundle(Mirrors(), None).contents.images, strict=True):
        if (image := Reference.parse(name)).registry != "localhost":
            served.publish_archive(image.repository, image.version, parts.image(own, "x86_64"))
    yield served
    served.close()


@pytest.fixture
def mirrors(upstream, tmp_path):
    """With Debian's real archive, and a signed stand-in for NVIDIA's."""
    require_program("gpg", "apt-ftparchive")
    (tmp_path / "mirror").mkdir()
    mirror = Mirror(tmp_path / "mirror")
    (cuda := mirror.folder / "cuda/debian13/x86_64").mkdir(parents=True)
    shutil.copy(mirror.folder / "cuda/debian12/x86_64/cuda-keyring_1.1-1_all.deb", cuda)
    build_driver_packages(cuda)
    mirror.index(cuda)
    mirror.sign(cuda)
    debian = subprocess.check_output(
        ["bash", "-c", "source tools/debian.sh; debian_mirror"], cwd=TESTS, text=True
    )
    yield {**tomlkit.parse(mirror.settings())["mirrors"], **upstream.mirrors, "distribution": debian.strip()}
    mirror.server.shutdown()


def flip_a_bit(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        content[len(content) // 2] ^= 1


def test_a_bundle_is_all_that_up_needs(machine_room, mirrors, tmp_path, monkeypatch):
    room, file = machine_room, tmp_path / "cluster.tar"
    hosts = room.add_hosts(2, has_driver=False)
    room.write_spec(kubernetes="", more=QUEUE_SETTINGS)
    assert room.gpuyard("plan", "--save", tmp_path / "saved").returncode == 0

    elsewhere = tmp_path / "elsewhere.toml"
    spec = tomlkit.parse((room.folder / "cluster.toml").read_text())
    elsewhere.write_text(tomlkit.dumps({"name": "test", "pools": spec["pools"].unwrap(), "mirrors": mirrors}))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    gpuyard_bundle(file, elsewhere, tmp_path / "saved")
    shutil.rmtree(tmp_path / "cache")

    before = [host.checksums() for host in hosts]
    flip_a_bit(file)
    refused = room.gpuyard("up", "--yes", "--bundle", file)
    assert (refused.returncode, "is damaged" in refused.stderr) == (1, True), refused.stderr
    assert [host.checksums() for host in hosts] == before

    flip_a_bit(file)
    result = room.gpuyard("up", "--yes", "--bundle", file)
    assert result.returncode == 0, result.stdout + result.stderr + room.report()
    assert "registry.k8s.io/coredns/coredns:" in room.kubectl("get", "pods", "-A", "-o=json")
    assert [[*map(len, each.values())] for each in run_jobs(room)] == [[2], [1, 1]]
    assert hosts[0].sh("ls /etc/apt/sources.list.d; apt-mark showhold") == "nvidia-open\n"
    assert room.gpuyard("plan", "--exit-code").returncode == 0
