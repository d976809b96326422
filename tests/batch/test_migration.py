"""Each released version of the job database opens. tests/compatibility also runs the release itself."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard.batch.storage.jobs import Store
from gpuyard.common.errors import StorageError
from gpuyard.scheduler.nodes import Grant

FORMATS = Path(__file__).parents[1] / "formats"


def stored(path, version, more=""):
    with closing(sqlite3.connect(path)) as database:
        database.executescript((FORMATS / f"jobs-{version}.sql").read_text() + more)
    return path


def layout(path):
    query = """SELECT t.type, t.name, c.name, c.type, c."notnull", c.pk FROM sqlite_master t
        LEFT JOIN pragma_table_info(t.name) c WHERE t.name != 'sqlite_sequence' ORDER BY t.name, c.cid"""
    Store(path).close()
    with closing(sqlite3.connect(path)) as database:
        return database.execute(query).fetchall()


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_database_gets_the_layout_of_a_new_one_and_keeps_its_jobs(tmp_path, version):
    path = stored(tmp_path / "old.db", version)
    assert layout(path) == layout(tmp_path / "new.db")
    with closing(Store(path)) as store:
        ended, (held,) = store.history.job(1), store.load_active()
    assert (ended.state, ended.result.exit_status, ended.result.assigned_gpus[0]["model"]) == (
        "failed",
        3,
        "A100",
    )
    assert (held.spec.options.tasks, list(held.held), held.spec.settings.uid) == ("1-2", [0, 1], 0)


def test_version_3s_open_attempts_and_pod_marks_are_migrated(tmp_path):
    grants = '[["n1", 2, 9, ["a", "b"], 500, [["fpga", 1]]], ["global", 0, 0, [], 1000, [["matlab", 2]]]]'
    notes = '{"ids": {"fpga": ["f0"]}, "fate": "preempted", "is_suspended": false}'
    more = "".join(
        f"""INSERT INTO task VALUES (2, {task}, 'running', 'TERM');
        INSERT INTO attempt (job, task, number, mark, boot_id, gpus, started_at, grants, notes)
        VALUES (2, {task}, 1, 'nonce{task}', 'pod{task}', '[]', 5, '{grants}', '{notes}');"""
        for task in (1, 2)
    )
    more += "UPDATE server SET engine = json_object('namespace', 'jobs');"
    (tmp_path / "spool/pods").mkdir(parents=True)
    (tmp_path / "spool/pods/pod2").touch()
    with closing(Store(stored(tmp_path / "jobs.db", 3, more))) as store:
        first, second = store.load_active()[0].running.values()
    assert (first.may_have_run, second.may_have_run) == (False, True)
    assert (first.nonce, first.runner_handle, first.requeue_cause) == ("nonce1", "pod1", "preempted")
    assert (first.resource_ids, first.stop_signal) == ({"fpga": ["f0"]}, "TERM")
    assert first.allocation.grants == (
        Grant("n1", 2, 9, ("a", "b"), 500, (("fpga", 1),)),
        Grant("global", counted=(("matlab", 2),)),
    )


def test_a_migration_that_fails_leaves_the_database_as_it_was(tmp_path):
    path = stored(tmp_path / "jobs.db", 3, "UPDATE attempt SET grants = 'damaged';")
    with closing(sqlite3.connect(path)) as database:
        before = list(database.iterdump())
        with pytest.raises(StorageError, match="can't be opened"):
            Store(path)
        assert (list(database.iterdump()), database.execute("PRAGMA user_version").fetchone()) == (
            before,
            (3,),
        )
