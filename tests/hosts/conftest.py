import tempfile
from pathlib import Path

import pytest

from tests.hosts.mirror import Mirror
from tests.hosts.site import Container
from tests.support.requirements import require_program, require_root
from tests.support.surveys import SurveyedHost


@pytest.fixture(scope="session")
def mirror(tmp_path_factory):
    require_root()
    for program in ("gcc", "gpg", "apt-ftparchive"):
        require_program(program)
    served = Mirror(tmp_path_factory.mktemp("mirror"))
    yield served
    served.server.shutdown()


@pytest.fixture
def new_host(site, host_root, mirror):
    return lambda name="gpu01", **options: Container(site, host_root, name, mirror, **options)


@pytest.fixture
def surveyed(tmp_path):
    return lambda system="ubuntu-24.04": SurveyedHost(Path(tempfile.mkdtemp(dir=tmp_path)), system)
