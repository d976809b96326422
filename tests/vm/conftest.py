import os
from pathlib import Path

import pytest

from tests.support.requirements import require, require_root


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(scope="session")
def images():
    require_root()
    folder = Path(f"{os.environ.get('GPUYARD_HOST_ROOT')}-vm")
    require((folder / "complete").exists(), "needs the images that `make test-vm` builds")
    return folder
