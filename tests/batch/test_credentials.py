"""The token with which a job acts as its owner."""

import json
import socket
from contextlib import closing

import pytest

from gpuyard.batch.storage.database import Database
from gpuyard.client import Client, GpuyardError


def test_a_jobs_token_is_its_owner_without_a_managers_rights_and_only_while_it_runs(yard):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    yard.serve("--listen", address)
    owner = yard.submit("parent")["owner"]
    with closing(Database(yard.home.database)) as database:
        secret = json.loads(database.execute("SELECT notes FROM attempt")[0][0])["secret"]
    job = Client(f"http://{address}", f"gpuyard-job.1.1.{secret}")
    assert job.submit(["true"])["owner"] == owner
    with pytest.raises(GpuyardError, match="operator privileges"):
        job.submit(["true"], priority=1)
    with pytest.raises(GpuyardError, match="a token does not allow this"):
        job._server.request("POST", "/v1/tokens", {"name": "longer-lived"})
    with pytest.raises(GpuyardError, match="no longer runs"):
        Client(f"http://{address}", f"gpuyard-job.1.1.{'0' * len(secret)}").job(1)
    yard.release("parent")
    yard.wait_for("parent", "succeeded")
    with pytest.raises(GpuyardError, match="no longer runs"):
        job.job(1)
