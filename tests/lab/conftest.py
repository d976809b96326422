import os
from pathlib import Path

import pytest

from tests.lab.cluster import Lab
from tests.support.requirements import require, require_root


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    require_root()
    tools = os.environ.get("GPUYARD_LAB_TOOLS", "")
    require(tools and Path(tools, "complete").exists(), "needs the lab's programs, which `make test` fetches")
    require(Path("/sys/fs/cgroup/devices").is_dir(), "the lab needs cgroup v1")
    lab = Lab(tmp_path_factory.mktemp("lab"), tools)
    try:
        lab.up(nodes=3)
        yield lab
    finally:
        lab.down()
