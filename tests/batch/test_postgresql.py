"""A server on PostgreSQL, on one machine: its lock, its password, and the move from SQLite."""

import signal
from contextlib import closing

import pytest

from gpuyard.batch.storage import leadership as module
from gpuyard.batch.storage.database import Database, address_of
from gpuyard.batch.storage.leadership import Leadership
from gpuyard.common.database_urls import checked_url
from gpuyard.common.errors import StorageError
from tests.support.postgresql import PostgreSQLServer
from tests.support.waiting import until
from tests.support.yard import assert_refused

pytestmark = pytest.mark.sqlite_only


def test_only_a_silent_leader_is_replaced_and_it_can_then_write_nothing(postgresql, monkeypatch):
    url = postgresql.new_url()
    with closing(Database(url)) as first, closing(Database(url)) as second:
        leader, standby, lost = Leadership(first), Leadership(second), []
        leader.engine.on_lost = lost.append
        assert (leader.try_to_lock(), standby.try_to_lock()) == (True, False)
        leader.begin_term("first")
        with closing(Database(postgresql.new_url())) as other_site:
            assert Leadership(other_site).try_to_lock()

        monkeypatch.setattr(module, "_IS_SILENT", module._IS_SILENT.replace(f"{module.SILENT_S}", "0.2"))
        with pytest.raises(StorageError), first.transaction():  # noqa: PT012
            first.raise_counter("job", 5)
            until(standby.try_to_lock)
        standby.begin_term("second")
        assert (bool(lost), second.counter("job"), standby.term > leader.term) == (True, 0, True)
        with pytest.raises(StorageError):
            first.raise_counter("job", 6)


def test_a_failed_statement_fails_its_transaction_even_if_the_error_is_ignored(postgresql):
    with closing(Database(postgresql.new_url())) as database:
        with pytest.raises(StorageError, match="can't be written"), database.transaction():  # noqa: PT012
            database.raise_counter("job", 5)
            with pytest.raises(StorageError):
                database.execute("SELECT 1 / 0")
        assert database.counter("job") == 0


def test_a_newer_schema_is_refused(postgresql):
    with closing(Database(url := postgresql.new_url())) as database:
        database.execute("UPDATE gpuyard_schema SET version = 999")
    with pytest.raises(StorageError, match=r"schema 999.*upgrade"):
        Database(url)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:hunter2@db/x",
        "postgresql://u:hunter2/?#@db/x",
        "postgres://db/x?sslmode=require&password=hunter2",
        "host=db password=hunter2",
        "postgresql://u:hunter2@[db/x",
    ],
)
def test_an_address_with_a_password_is_refused_and_not_repeated(url):
    with pytest.raises(ValueError, match="address") as refusal:
        checked_url(url)
    assert "hunter2" not in str(refusal.value)


def test_a_pasted_address_is_trimmed():
    url = "postgresql://gpuyard@db1:5432,db2:5432/gpuyard?sslmode=verify-full"
    assert checked_url(f" {url}\r\n") == url


def test_a_site_moves_with_its_running_jobs(yard, postgresql):
    def everything():
        paths = ("/v1/jobs?all=true", "/v1/accounting", "/v1/tokens")
        answers = [yard.client.request("GET", path) for path in paths]
        return [answers[0]["jobs"][0], [job["state"] for job in answers[0]["jobs"]], *answers[1:]]

    url = postgresql.new_url()
    yard.client.wait(yard.submit("done", "echo kept", gpus=1)["id"])
    yard.submit("running")
    yard.submit("held", 'echo "$WORD"', hold=True, environment={"WORD": "grüß"})
    yard.client.request("POST", "/v1/tokens", {"name": "laptop"})
    until(lambda: yard.runs("running"))
    before = everything()
    assert_refused(yard("move-database", url), "gpuyard stop")
    yard.kill_server()
    assert "has 3 jobs" in yard("move-database", url).stderr
    assert (address_of(yard.home.database), yard.home.database.exists()) == (url, False)

    assert everything() == before
    yard.release("running", 3)
    yard.client.act("release", ["held"])
    assert (yard.client.wait(2)["exit_status"], yard.client.wait(3)["state"]) == (3, "succeeded")
    assert (yard("logs", 3).stdout, yard.runs("running"), yard.submit("next", "true")["id"]) == (
        "grüß\n",
        1,
        4,
    )


@pytest.mark.slow
def test_nothing_replaces_a_queue_by_mistake(yard, new_yard, box, postgresql):
    url, other = postgresql.new_url(), new_yard(box)
    assert_refused(yard("move-database", url), "there is no", "serve --database")
    for each in (yard, other):
        each.client.wait(each.submit("done", "echo kept")["id"])
        each("stop")
    assert_refused(yard("serve", "--database", url), "move-database")
    assert_refused(yard("move-database", url.replace(f":{postgresql.port}/", ":1/")), "can't be reached")
    assert yard("move-database", url).returncode == 0
    assert "already" in yard("move-database", url).stderr
    assert_refused(yard("move-database", postgresql.new_url()), "already uses")
    assert_refused(yard("serve", "--database", postgresql.new_url()), "is empty")
    assert_refused(other("move-database", url), "holds a site's jobs")

    yard.submit("running")
    until(lambda: yard.runs("running"))
    assert_refused(new_yard(box)("serve", "--database", url), str(yard.home.path), "standby")
    yard("stop")
    assert_refused(new_yard(box)("serve", "--database", url), "has running jobs")
    assert (yard.job("running")["state"], other.job("done")["state"]) == ("running", "succeeded")


@pytest.mark.slow
def test_a_server_outlasts_a_restart_of_its_database_and_needs_its_password(yard, tmp_path):
    database = PostgreSQLServer(tmp_path / "db", password="p@ss word")
    try:
        url = database.new_url()
        assert_refused(yard("serve", "--database", url), "password")
        (tmp_path / "password").write_text("p@ss word\r\n")
        yard.variables["GPUYARD_DATABASE_PASSWORD_FILE"] = str(tmp_path / "password")
        server, log = yard.serve("--database", url), yard.folder / "serve.log"
        yard.submit("running")
        until(lambda: yard.runs("running"))
        database.stop()
        until(lambda: "waits for its database" in log.read_text())
        client = yard.start("submit", "true")
        until(lambda: "waiting for it" in client.stderr.readline())
        yard.release("running", 3)
        database.start()
        until(lambda: log.read_text().count("serving") == 2)
        assert (yard.client.wait(1)["exit_status"], yard.runs("running")) == (3, 1)
        assert (client.stdout.read(), len(yard.jobs())) == ("2\n", 2)
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
    finally:
        database.stop()
