import pytest

from tests.cluster.conftest import _room_tools, bundle, machine_room, older_bundle  # noqa: F401
from tests.formation.situations import MadeUpSite


@pytest.fixture
def lab(tmp_path):
    return MadeUpSite(tmp_path)
