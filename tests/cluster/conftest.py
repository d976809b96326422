import shutil

import pytest

from tests.cluster.bundles import TOOLS, write_test_bundle
from tests.cluster.room import MachineRoom, missing_for_room
from tests.support.requirements import require, require_tool
from tests.tools.table import CONDA, OLDER_KUBERNETES


@pytest.fixture(scope="session")
def _room_tools():
    obstacle = missing_for_room()
    require(obstacle is None, obstacle)
    for tool in TOOLS:
        require_tool(tool)


@pytest.fixture
def machine_room(_room_tools, tmp_path):
    room = MachineRoom(tmp_path / "site")
    yield room
    room.close()


def _bundle(tmp_path_factory, kubernetes):
    require_tool(kubernetes)
    folder = write_test_bundle(tmp_path_factory.mktemp("bundle"), kubernetes)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def bundle(_room_tools, tmp_path_factory):
    yield from _bundle(tmp_path_factory, CONDA)


@pytest.fixture(scope="session")
def older_bundle(_room_tools, tmp_path_factory):
    """With the minor version of Kubernetes before that of `bundle`."""
    yield from _bundle(tmp_path_factory, OLDER_KUBERNETES)
