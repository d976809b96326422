"""What release 07b408b stored opens whole in this version, and its running jobs go on."""

import base64
import json
from contextlib import closing
from pathlib import Path

import pytest

from tests.compatibility import scenario
from tests.compatibility.answers import MESSAGES, READINGS, differences, normalised, stored_answers
from tests.compatibility.scenario import (
    ARRAY,
    DEFERRED,
    DEPENDENT,
    ERRORED,
    FOLLOWER,
    HELD,
    PAUSED,
    PENDING,
    QUEUED,
    RUNNING,
    Installation,
)
from tests.support.waiting import is_running, until
from tests.support.yard import GPUYARD

pytestmark = pytest.mark.sqlite_only

T4 = "0000:ca:00.0"


@pytest.fixture
def site(tmp_path, release):
    with closing(Installation(tmp_path / "site", release)) as made:
        made.start_server()
        yield made


def upgrade(site):
    site.programs = GPUYARD.parent
    site.start_server()


def exactly(answers, site):
    """Times and measured usage are kept: they were stored, so they must come back."""
    return normalised(answers, site, MESSAGES | READINGS)


def assert_kept(before, after):
    changes = list(differences(before, after))
    assert not changes, "\n".join(changes)


def outcome(site, job):
    view = site.ended(job)
    output = base64.b64decode(site.get(f"/v1/jobs/{job}/output")["stdout"]).decode()
    return view["state"], view["exit_status"], output


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def test_jobs_and_tokens_open_whole_and_running_jobs_are_adopted(site):
    scenario.fill_queue(site)
    kept, revoked = (site.post("/v1/tokens", name=name) for name in ("laptop", "lost laptop"))
    site.out(f"gpuyard token revoke {revoked['id']}")
    before, usage = exactly(stored_answers(site), site), site.get("/v1/usage")["usage"]
    site.stop_server()

    upgrade(site)
    assert_kept(before, exactly(stored_answers(site), site))
    # The project has no running job, so its hours stand still.
    assert [row["slot_hours"] for row in site.get("/v1/usage")["usage"] if row["project"]] == [
        pytest.approx(usage[1]["slot_hours"])
    ]
    assert site.over_tcp("GET", "/v1/server", kept["token"]).status_code == 200
    assert site.over_tcp("GET", "/v1/server", revoked["token"]).status_code == 401
    # The same idempotency key gives the same job, and a new job gets the next id.
    site.add(HELD, "held", "true", hold=True, priority=-5, rerun=True, context={"step": "last"})
    site.add(QUEUED + 1, "new", "true")

    # A second start finds the files already converted.
    site.ended(QUEUED + 1)
    before = exactly(stored_answers(site), site)
    site.stop_server()
    site.start_server()
    assert_kept(before, exactly(stored_answers(site), site))

    _control_an_adopted_job(site)
    _finish_the_adopted_jobs(site)
    _start_the_waiting_jobs(site)


def _control_an_adopted_job(site):
    pid = int((site.folder / "paused.pid").read_text())
    until(lambda: is_stopped(pid))
    site.out(f"qmod -usj {PAUSED}")
    until(lambda: not is_stopped(pid))
    site.out(f"qmod -sj {PAUSED}")
    until(lambda: is_stopped(pid))
    site.out(f"gpuyard cancel {PAUSED}")
    assert site.ended(PAUSED)["state"] == "cancelled"
    assert not is_running(pid)
    assert site.get("/v1/cluster")["counted"]["licence"] == {"total": 2, "free": 2}


def _finish_the_adopted_jobs(site):
    site.release("running")
    state, status, output = outcome(site, RUNNING)
    assert (state, status, output.split()[0], output.split()[-1]) == ("succeeded", 0, "before", "after")
    assert site.runs("running") == 1
    assert outcome(site, PENDING) == ("succeeded", 0, "grüß dich\n")
    assert site.ended(DEPENDENT)["state"] == "succeeded"

    site.release("array", 7)
    site.ended(ARRAY)
    records = site.get(f"/v1/accounting?job={ARRAY}")["records"]
    assert [(each["task"], each["attempt"], each["exit_status"]) for each in records] == [
        (1, 1, 0),
        (2, 1, 4),
        (3, 1, 7),
        (4, 1, 7),
        (5, 1, 7),
    ]


def _start_the_waiting_jobs(site):
    waiting = [job["id"] for job in site.get("/v1/jobs")["jobs"] if job["state"] == "pending"]
    assert waiting == [ERRORED, HELD, FOLLOWER, DEFERRED, QUEUED]
    (site.folder / "mended").touch()
    site.out(f"qmod -cj {ERRORED} && gpuyard release {HELD} {FOLLOWER} && qmod -e short")
    for job in (ERRORED, HELD, FOLLOWER, QUEUED):
        assert site.ended(job)["state"] == "succeeded"
    assert site.ended(ERRORED)["attempt"] == 2
    assert [job["id"] for job in site.get("/v1/jobs")["jobs"]] == [DEFERRED]


@pytest.mark.slow
def test_the_releases_queue_moves_straight_to_postgresql_with_its_running_jobs(site, postgresql):
    scenario.fill_queue(site)
    before = exactly(stored_answers(site), site)
    site.stop_server()
    site.programs = GPUYARD.parent
    site.out(f"gpuyard move-database '{postgresql.new_url()}'")
    upgrade(site)
    assert_kept(before, exactly(stored_answers(site), site))
    assert not site.home.database.exists()
    _control_an_adopted_job(site)
    _finish_the_adopted_jobs(site)
    _start_the_waiting_jobs(site)


def test_a_job_that_ends_during_the_upgrade_keeps_its_status_and_output(site):
    site.add(1, "late", f"echo $$ > late.pid; ({scenario.HOLD}) > /dev/null; echo last words; exit 5")
    until(lambda: site.runs("late"))
    site.stop_server()
    site.release("late")
    until(lambda: not is_running(int((site.folder / "late.pid").read_text())))
    upgrade(site)
    assert outcome(site, 1) == ("failed", 5, "last words\n")
    assert site.runs("late") == 1


def test_a_backup_is_restored(site, tmp_path):
    scenario.fill_queue(site)
    token = site.post("/v1/tokens", name="laptop")
    paths = ("/v1/jobs?all=true&limit=4", "/v1/accounting?job=1", f"/v1/jobs/{scenario.LOGGED}", "/v1/tokens")
    before = exactly([site.get(path) for path in paths], site)
    backup = tmp_path / "monday.db"
    site.out(f"gpuyard backup {backup}")

    with closing(Installation(tmp_path / "replacement")) as new:
        new.out(f"gpuyard restore --keep-tokens {backup}")
        new.start_server()
        assert_kept(before, exactly([new.get(path) for path in paths], new))
        assert new.over_tcp("GET", "/v1/server", token["token"]).status_code == 200
        # They may have run since the backup, so none starts unasked.
        jobs = {job["id"]: job for job in new.get("/v1/jobs?all=true")["jobs"]}
        assert list(jobs) == list(range(1, QUEUED + 1))
        assert all(jobs[job]["held"] for job in range(PENDING, QUEUED + 1) if job != scenario.DEPENDENT)
        # The new home has no record of how the running job ended, so it counts as lost.
        assert new.ended(scenario.RUNNING)["state"] == "failed"
        assert new.ended(scenario.DEPENDENT)["state"] == "cancelled"
        assert jobs[ARRAY]["tasks"]["succeeded"] == 1
        new.out(f"gpuyard release {PENDING}")
        assert outcome(new, PENDING) == ("succeeded", 0, "grüß dich\n")


def test_a_disabled_gpu_stays_out_of_service_and_keeps_its_history(site):
    def history():
        (node,) = site.get("/v1/cluster")["nodes"]
        return site.get(f"/dashboard/data/node?name={node['name']}")["history"]

    def unhealthy():
        gpus = json.loads(site.sh("gpuyard gpu status --json").stdout)["gpus"]
        return {gpu["address"]: gpu["faults"] for gpu in gpus if not gpu["healthy"]}

    site.out(f"gpuyard gpu disable {T4} --reason 'fan rattles' && gpuyard reload")
    faults, entries = unhealthy(), until(history)
    assert list(faults) == [T4]
    assert "fan rattles" in entries[0]["text"]
    site.stop_server()

    upgrade(site)
    assert_kept(faults, unhealthy())
    assert_kept(entries, history())
    (node,) = site.get("/v1/cluster")["nodes"]
    assert [gpu["id"] for gpu in node["gpus"] if "fan rattles" in (gpu["problem"] or "")] == [T4]

    site.out(f"gpuyard gpu enable {T4} && gpuyard reload")
    site.add(1, "on the t4", "true", gpus=1, model="t4")
    assert [gpu["id"] for gpu in site.ended(1)["assigned_gpus"]] == [T4]
    until(lambda: len(history()) == 2)
    assert_kept(entries, history()[1:])
