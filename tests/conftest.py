import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from tests.hosts.site import Site
from tests.support.image import BuiltImage
from tests.support.requirements import require, require_program, require_root, require_tool
from tests.support.yard import Yard
from tests.tools.table import BASE_IMAGE, EARLIER_RELEASE, HOST_ROOT, LAB, missing_history

pytest_plugins = ["tests.support.stores"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test may reach the developer's own server or cluster."""
    for name in os.environ:
        if name.startswith("GPUYARD_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GPUYARD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GPUYARD_STATE", str(tmp_path / "gpuyard-state"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)


@pytest.fixture(scope="session")
def shared():
    """Public captures of real machines, kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared/data"
    require(folder.is_dir(), "needs the public captures in ../shared/data")
    return folder


@pytest.fixture
def new_yard(tmp_path):
    yards = []

    def make(snapshot=None, **options):
        yards.append(Yard(tmp_path / f"yard{len(yards)}", snapshot, **options))
        return yards[-1]

    yield make
    for yard in yards:
        yard.close()


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    require_program("gcc")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parent / "support/nvml_stand_in.c"
    subprocess.run(
        ["gcc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source],
        check=True,
    )
    return folder


@pytest.fixture
def nvml(nvml_library, monkeypatch):
    """Makes live scans find the stand-in's four GPUs. Returns their PCI domain, which no real card has."""
    domain = f"{0x10000 + os.getpid():x}"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_DOMAIN", domain)
    return domain


@pytest.fixture(scope="session")
def host_root():
    """The root folder that test hosts boot from."""
    require_root()
    require_program("systemd-nspawn")
    require_tool(LAB)
    return require_tool(HOST_ROOT)


@pytest.fixture(scope="session")
def release():
    """The `bin` folder of an earlier release, installed from the git history with the lock that it had."""
    # Not even CI can fetch a history that its clone lacks.
    if not EARLIER_RELEASE.stamp.exists() and (reason := missing_history()):
        pytest.skip(reason)
    return require_tool(EARLIER_RELEASE) / "bin"


@pytest.fixture(scope="session")
def built_image(tmp_path_factory):
    require_tool(BASE_IMAGE)
    return BuiltImage(tmp_path_factory.mktemp("image"))


@pytest.fixture
def site(tmp_path):
    require_program("ssh-keygen")
    made = Site(tmp_path)
    yield made
    made.close()
