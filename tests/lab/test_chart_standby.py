"""`up` moves a running queue to PostgreSQL, and its standby takes over from a node that is cut off."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpuyard.common.errors import RefusedError
from gpuyard.deploy import queue
from tests.lab.installation import Installation
from tests.support.postgresql import PostgreSQLServer
from tests.support.waiting import until

pytestmark = [pytest.mark.xdist_group("one lab at a time"), pytest.mark.slow, pytest.mark.timeout(600)]

PASSWORD = "p@ss $(word)"
HOLD = "echo x >> runs; echo before; until [ -e gate ]; do sleep 0.2; done; echo after"


@pytest.fixture
def database(lab):
    with tempfile.TemporaryDirectory() as folder:
        server = PostgreSQLServer(Path(folder), "10.77.0.1", [lab.state / "in"], PASSWORD)
        yield server
        server.stop()


@pytest.fixture
def up(lab, built_image, database, in_lab_network, tmp_path, monkeypatch):
    """The database outlasts it, since `down` takes a backup."""
    made = Installation(lab, tmp_path, built_image.archive())
    lab.import_image("n2", built_image.archive())
    monkeypatch.delenv("GPUYARD_HOME")
    for name, value in made.variables.items():
        monkeypatch.setenv(name, value)
    yield made
    lab.set_link("n2", "up")
    lab.set_link("n3", "up")
    print(lab.kubectl("get", "pods,events", "-n", "gpuyard", "-o", "wide"))
    print(
        lab.kubectl(
            "logs", "-n", "gpuyard", "-l", "app.kubernetes.io/component=server", "--prefix", "--tail=30"
        )
    )
    queue.remove(made.spec(), made.site(), print)
    made.close()


def server_nodes(lab, selector="app.kubernetes.io/component=server"):
    pods = json.loads(lab.kubectl("get", "pods", "-n", "gpuyard", "-l", selector, "-o", "json"))["items"]
    return sorted(each["spec"]["nodeName"] for each in pods if "deletionTimestamp" not in each["metadata"])


def test_a_queue_moves_under_a_job_and_outlives_its_leaders_node(lab, up, database, monkeypatch):
    plain, site = up.spec(), replace(up.site(), has_agent=False)
    plain.queue.chart["server"]["nodeSelector"] = {"gpuyard.io/spec": "lab"}
    spec = plain.model_copy(update={"queue": plain.queue.model_copy(update={"database": database.new_url()})})
    queue.install(plain, site, print)
    up.out("gpuyard run --gpus 0 echo kept")
    up.out(f"gpuyard submit -- sh -c '{HOLD}'")
    until((up.shared / "runs").exists)

    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert "Move the queue's database" in queue.plan(spec, site)[0]
    queue.install(spec, site, print)
    assert (queue.plan(spec, site), server_nodes(lab)) == ([], ["n2", "n3"])
    assert PASSWORD not in up.out("helm get all gpuyard -n gpuyard", KUBECONFIG=str(site.kubeconfig))
    with pytest.raises(RefusedError, match="keep `database`"):
        queue.plan(plain, site)

    as_server = ["--as=system:serviceaccount:gpuyard:gpuyard-server", "-n", "gpuyard", "--dry-run=server"]
    pod = lab.kubectl("get", "pods", "-n", "gpuyard", "-o", "name").split()[0]
    with pytest.raises(AssertionError, match="only the label"):
        lab.kubectl("set", "image", pod, "server=localhost/busybox:1", *as_server)

    (leader,) = server_nodes(lab, "gpuyard.io/leader")
    lab.set_link(leader, "down")
    began = time.monotonic()
    assert up.out("qsub -terse -h -b y true") == "3\n"
    print(f"qsub took {time.monotonic() - began:.1f} s")
    assert time.monotonic() - began < 30
    assert server_nodes(lab, "gpuyard.io/leader") == [{"n2": "n3", "n3": "n2"}[leader]]
    lab.set_link(leader, "up")

    (up.shared / "gate").touch()
    assert up.out("gpuyard wait 2; gpuyard logs 1; gpuyard logs 2").endswith("kept\nbefore\nafter\n")
    assert (up.shared / "runs").read_text() == "x\n"
    assert "has restored" in up.sh("gpuyard backup now.db; qsub -h -b y true; gpuyard restore now.db").stderr
    assert [job["id"] for job in json.loads(up.out("gpuyard jobs --all --json"))["jobs"]] == [1, 2, 3]
