"""Gathering a plan's packages with apt, and the plan that takes them from the bundle."""

import hashlib
import shutil
import tarfile

import pytest

from gpuyard.bundle import apt_download
from gpuyard.bundle.contents import HostKind
from gpuyard.bundle.packages import read_package_set
from gpuyard.common.errors import GpuyardError
from gpuyard.hosts.gather_packages import gather_packages
from gpuyard.hosts.plan.bundled import from_bundle
from tests.hosts.mirror import PASSWORD, build_package
from tests.support.surveys import KERNELS, keys, refusal

KIND = HostKind("debian-12", "x86_64")
PINNED = "driver.version = '590.44'"
INSTALLER = b"#!/bin/sh\n"


@pytest.fixture(scope="module")
def archive(mirror):
    """Debian's archive, as the mirror's key signs it."""
    pool = mirror.folder / "debian-archive"
    pool.mkdir()
    for name in (
        "dkms",
        "make",
        f"linux-headers-{KERNELS['debian']}",
        "linux-headers-amd64",
        "libc6",
        "unused",
    ):
        build_package(pool, name, "1.0")
    build_package(pool, "gcc", "4:12.0", Depends="libc6")
    build_package(pool, "nftables", "1.0")
    mirror.index(pool)
    for suite in ("/dists/bookworm", "/dists/bookworm-updates", "-security/dists/bookworm-security"):
        (folder := mirror.folder / f"debian-archive{suite}/main/binary-amd64").mkdir(parents=True)
        (folder / "Packages").write_text((pool / "Packages").read_text() * suite.endswith("bookworm"))
        mirror.sign(folder.parents[1])
    (mirror.folder / "cuda/driver-595.80.run").write_bytes(INSTALLER)
    return f"http://{mirror.address}/debian-archive"


@pytest.fixture
def host(surveyed):
    made = surveyed("debian-12")
    made.card()
    return made


@pytest.fixture
def gather(host, mirror, archive, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    keyring = shutil.copy(mirror.folder / "toolkit/gpgkey", tmp_path / "debian.asc")
    monkeypatch.setattr(apt_download, "_keyring", lambda _: keyring)

    def run(*pools):
        plans = [(host.plan(pool, mirror.settings()), host.facts()) for pool in pools]
        return gather_packages(plans, ["nftables"], archive, tmp_path, print)

    return run


def test_a_set_has_each_pools_pinned_packages_and_the_plan_downloads_nothing(host, gather):
    sets = gather(PINNED, "driver.branch = 580")
    with tarfile.open(sets[KIND]) as archive:
        names = {name.removesuffix("_amd64.deb") for name in archive.getnames()}
    assert {name for name in names if "nvidia" in name} == {
        *("nvidia-open_590.44-1", "libnvidia-compute_590.44-1"),
        *("nvidia-open-580_580.95.05-1", "libnvidia-compute_580.95.05-1"),
        "nvidia-container-toolkit_1.18.0-1",
    }
    assert {"libc6_1.0", "nftables_1.0"} <= names
    assert "unused_1.0" not in names
    assert PASSWORD[:6].encode() not in sets[KIND].read_bytes()

    online = host.plan(PINNED)
    plan = from_bundle(online, host.facts(), sets)
    assert set(keys(online)) - set(keys(plan)) == {"gpuyard-nvidia", "gpuyard-nvidia-toolkit"}
    installing = [step for step in plan.steps if step.key in ("headers", "driver", "toolkit")]
    assert [step.calls[0] for step in installing] == [("use_bundled_packages",)] * 3
    assert [[upload.source() for upload in step.uploads] for step in installing] == [[sets[KIND]], [], []]

    host.write(f"var/lib/gpuyard/packages/{read_package_set(sets[KIND]).name}/Packages", "")
    assert not any(step.uploads for step in from_bundle(online, host.facts(), sets).steps)
    assert "has no nvidia-open=620.*;" in refusal(
        from_bundle(host.plan("driver.branch = 620"), host.facts(), sets)
    )
    assert "has no packages for debian-12 on x86_64" in refusal(from_bundle(online, host.facts(), {}))
    assert from_bundle(online, host.facts(), None) is online


def test_an_installer_that_the_spec_names_is_in_the_set(host, gather, mirror):
    checksum = hashlib.sha256(INSTALLER).hexdigest()
    pool = f"driver = {{ url = '{mirror.url}/cuda/driver-595.80.run', sha256 = '{checksum}' }}"
    sets = gather(pool)
    calls = from_bundle(host.plan(pool), host.facts(), sets).step("driver").calls
    assert ("bundled_installer", read_package_set(sets[KIND]).name, checksum, ".run") in calls
    assert mirror.address not in str(calls)
    other = refusal(from_bundle(host.plan(pool.replace(checksum, "0" * 64)), host.facts(), sets))
    assert f"has no http://***@{mirror.address}/cuda/driver-595.80.run" in other


def test_what_apt_refuses_is_reported(gather, mirror, tmp_path):
    with pytest.raises(
        GpuyardError, match=r"(?s)pin what the repositories have.*'590\.99\*' for 'nvidia-open'"
    ):
        gather("driver.version = '590.99'")
    shutil.copy("/usr/share/keyrings/debian-archive-keyring.gpg", tmp_path / "debian.asc")
    with pytest.raises(GpuyardError, match="is not signed"):
        gather(PINNED)


def test_rhels_packages_are_refused_with_the_way_out(surveyed, tmp_path):
    (host := surveyed("rhel-9.4")).card()
    with pytest.raises(GpuyardError, match="only for Debian and Ubuntu; for rhel-9, give --no-packages"):
        gather_packages([(host.plan(), host.facts())], [], None, tmp_path, print)
