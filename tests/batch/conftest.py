import pytest

from tests.support.machines import a100_box


@pytest.fixture(scope="session")
def box(tmp_path_factory):
    return a100_box(tmp_path_factory.mktemp("box"))


@pytest.fixture
def yard(new_yard, box):
    return new_yard(box)
