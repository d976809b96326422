"""Output that the server keeps: its cap, a full disk, and its deletion."""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard.batch.storage.database import Database
from gpuyard.client.follow import read_output
from gpuyard.common.errors import GpuyardError
from gpuyard.jobs.home import Home
from tests.support.requirements import require_root
from tests.support.waiting import until
from tests.support.yard import GPUYARD, HOLD, assert_refused


def test_past_the_cap_a_job_fails_unless_its_client_is_attached(new_yard, box):
    yard = new_yard(box, config="slots = 4\nmax_output_mib = 1")
    yard.submit("endless", "yes")
    array = yard.submit("array", "head -c 600000 /dev/zero", tasks="1-3", max_running=1)["id"]
    assert yard("run", "seq", 1_000_000).stdout.split() == [str(n) for n in range(1, 1_000_001)]
    assert_refused(yard("logs", 3), "too large to keep")
    assert "over the 1 MiB" in yard.wait_for("endless", "failed")["reason"]
    assert "over the 1 MiB" in yard.client.wait(array)["reason"]


def test_jobs_wait_on_a_full_disk_until_output_is_deleted(yard):
    require_root()
    script = 'mount -t tmpfs -o size=16m,mode=700 none "$GPUYARD_HOME" && exec "$0" serve --slots 4'
    environment = {**os.environ, **yard.variables}
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script, GPUYARD], env=environment) as server:
        try:
            inside = Path(f"/proc/{server.pid}/root{yard.home.path}")
            yard.client.home = Home(inside)
            until(yard.client.home.socket.exists)
            yard.client.wait(yard.submit("talker", "head -c 6000000 /dev/zero")["id"])
            disk = os.statvfs(inside)
            (inside / "fill").write_bytes(bytes(disk.f_bavail * disk.f_frsize - (1 << 20)))
            yard.submit("next", 'echo x >> "$0.runs"')
            until(lambda: "disk is full" in (yard.job("next")["reason"] or ""))
            with pytest.raises(OSError, match="No space"):
                (inside / "rest").write_bytes(bytes(2 << 20))
            assert yard.client.request("POST", "/v1/output/delete", {})["jobs"] == [1]
            yard.wait_for("next", "succeeded")
            assert yard.runs("next") == 1
        finally:
            server.terminate()


def test_output_is_deleted_only_when_asked_and_after_the_whole_job(yard):
    for name in ("old", "new"):
        yard.client.wait(yard.submit(name, "echo kept")["id"])
    yard.submit("array", f'echo kept; [ "$GPUYARD_TASK_ID" = 1 ] && exit; {HOLD}', tasks="1-2")
    until(lambda: yard.job("array")["tasks"]["succeeded"])
    yard.kill_server()
    with closing(Database(yard.home.database)) as database:
        database.execute("UPDATE job SET ended_at = 1 WHERE id = 1")
    for status in yard.home.spool.glob("*/status"):
        os.utime(status, (0, 0))
    assert yard("logs", 1).stdout == "kept\n"
    yard.kill_server()
    yard.home.config.write_text("keep_output_days = 7")
    yard.jobs()
    until(lambda: not (yard.home.spool / "1.1.1").exists())
    assert_refused(yard("logs", 1), "discarded", "keep_output_days")
    assert_refused(yard("clean", 3), "has not ended")
    assert yard("clean").returncode == 2
    assert json.loads(yard("clean", "--all", "--json").stdout)["jobs"] == [2]
    assert read_output(yard.client, yard.job("array"), 1)[0] == b"kept\n"


def test_logs_prints_every_run_and_says_why_it_cant(yard):
    yard.submit("job", "echo run $RESTARTED; [ $RESTARTED = 1 ] || exit 99", kind="batch")
    yard.wait_for("job", "succeeded")
    lines = yard.out("gpuyard logs 1 2>&1").splitlines()[-4:]
    assert lines == ["gpuyard: run 1 of job 1:", "run 0", "gpuyard: run 2 of job 1:", "run 1"]
    answer = json.loads(yard("logs", 1, "--json").stdout)
    assert (answer["earlier_runs"][0]["stdout"], answer["stdout"]) == ("run 0\n", "run 1\n")
    (stdout := yard.home.spool / "1.1.2/stdout").unlink()
    stdout.mkdir()
    with pytest.raises(GpuyardError, match="can't be read: Is a directory"):
        read_output(yard.client, yard.job("job"))
