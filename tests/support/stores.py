"""Runs tests on either engine: all with `--store=postgresql`, and those marked `both_stores` on both.

It is imported before pytest takes it as a plugin, so: PYTEST_DONT_REWRITE
"""

import tempfile
from pathlib import Path

import pytest

from gpuyard.batch.storage.database import address_of, record_address

_chosen = []
"""The PostgreSQL server, while a test is to run on it."""


def prepare_database(path):
    """Call this before a new home's first server starts."""
    if _chosen and not (path.exists() or address_of(path)):
        record_address(path, _chosen[-1].new_url())


def pytest_addoption(parser):
    parser.addoption(
        "--store", choices=["sqlite", "postgresql"], default="sqlite", help="the queue's database"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "both_stores: runs on SQLite and on PostgreSQL")
    config.addinivalue_line("markers", "sqlite_only: is about the file jobs.db, and stays on it")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_stores"):
        metafunc.parametrize("store_name", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture(scope="session")
def postgresql():
    from tests.support.postgresql import PostgreSQLServer

    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder:
        server = PostgreSQLServer(Path(folder))
        yield server
        server.stop()


@pytest.fixture(scope="session", autouse=True)
def _store_of_shared_servers(request):
    if request.config.getoption("--store") == "postgresql":
        _chosen.append(request.getfixturevalue("postgresql"))


@pytest.fixture(autouse=True)
def store_name(request):
    name, before = getattr(request, "param", request.config.getoption("--store")), _chosen.copy()
    if request.node.get_closest_marker("sqlite_only"):
        name = "sqlite"
    _chosen[:] = [request.getfixturevalue("postgresql")] if name == "postgresql" else []
    yield name
    _chosen[:] = before
