import os

import pytest

from tests.support.waiting import until
from tests.support.yard import assert_refused


def test_a_backup_of_a_running_server_is_restored(yard):
    yard.client.wait(yard.submit("done", "echo kept")["id"])
    yard.submit("running")
    yard.wait_for("running", "running")
    assert yard("backup", "monday.db").returncode == 0
    assert (yard.folder / "monday.db").stat().st_mode & 0o777 == 0o600
    assert_refused(yard("backup", "monday.db"), "exists")
    yard.release("running")
    yard.wait_for("running", "succeeded")
    yard.client.wait(yard.submit("later", "true")["id"])

    assert "1 unfinished job" in yard("restore", "monday.db").stderr
    yard("stop")
    assert [job["name"] for job in yard.jobs()] == ["done", "running"]
    assert (yard("logs", 1).stdout, yard.submit("next", "true")["id"]) == ("kept\n", 4)
    yard.wait_for("next", "succeeded")
    assert yard.runs("running") == 1
    assert list(yard.home.path.glob("jobs.db.before-*"))


def test_what_is_no_whole_backup_is_refused(yard):
    yard.client.wait(yard.submit("done", "true")["id"])
    yard("backup", "whole.db")
    whole = (yard.folder / "whole.db").read_bytes()
    for content in (b"", b"text\n", whole[: len(whole) // 2]):
        (yard.folder / "bad.db").write_bytes(content)
        assert_refused(yard("restore", "bad.db"), "not a whole backup")
    yard("stop")
    assert yard.job("done")["state"] == "succeeded"


def token_names(yard):
    return [token["name"] for token in yard.client.request("GET", "/v1/tokens")["tokens"]]


def test_a_restore_takes_back_no_revocation_and_no_drain(yard):
    yard.out("gpuyard token create revoked; gpuyard token create kept; gpuyard backup old.db")
    yard.out("gpuyard token revoke 1; gpuyard token create later; gpuyard drain '*' --reason fan")
    yard.out("gpuyard restore old.db; gpuyard stop")
    assert token_names(yard) == ["kept", "later"]
    assert yard.client.request("GET", "/v1/nodes")["nodes"][0]["state"] == "drained"


@pytest.mark.parametrize(("option", "tokens"), [("", []), ("--keep-tokens", ["laptop"])])
def test_a_restore_into_an_empty_home_reuses_no_id_and_trusts_no_token_unasked(
    yard, new_yard, box, option, tokens
):
    yard.submit("first", "true")
    yard.out("gpuyard token create laptop; gpuyard backup old.db")
    replacement = new_yard(box)
    replacement.out(f"gpuyard restore {option} {yard.folder}/old.db")
    assert (token_names(replacement), replacement.submit("next", "true")["id"]) == (tokens, 200_001)


def test_scheduled_backups_are_private_bounded_and_bring_back_the_settings(yard, new_yard, box):
    def backups():
        return sorted((yard.folder / "saved").glob("gpuyard-*.db"))

    yard.client.wait(yard.submit("done", "true")["id"])
    config = f'# Ours.\nbackup_hours = 0.0003\nkeep_backups = 1\nbackup_folder = "{yard.folder}/saved"\n'
    yard.home.config.write_text(config)
    yard("stop")
    yard.serve()
    (first,) = until(backups)
    until(lambda: first not in backups())
    yard("stop")
    assert [os.stat(each).st_mode & 0o777 for each in (first.parent, backups()[-1])] == [0o700, 0o600]

    replacement = new_yard(box)
    assert "the backup's differs" in replacement("restore", backups()[-1]).stderr
    assert (replacement.home.path / "config.toml.from-backup").read_text() == config
    replacement.home.config.unlink()
    assert "config.toml is restored" in replacement("restore", backups()[-1]).stderr
    assert replacement.home.config.read_text() == config
