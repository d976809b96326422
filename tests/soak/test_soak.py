import os
import subprocess
from contextlib import closing

import pytest

from tests.soak.sites import OneMachine
from tests.soak.soak import Soak
from tests.soak.workload import CRASH_STATUS, SCRIPT, prepare_folder
from tests.support.requirements import require_program
from tests.support.waiting import until


@pytest.mark.slow
def test_a_short_soak_on_one_machine(tmp_path):
    with closing(OneMachine(tmp_path)) as site:
        outcome = Soak(site, seed=1).run(30)
    assert outcome.problems == []
    assert outcome.resets
    assert outcome.endings["hardware"]


def test_the_jobs_notice_a_second_run_and_a_shared_card(tmp_path):
    require_program("gcc")
    prepare_folder(tmp_path, ["n1.a", "n1.b"])

    def start(job, run, card, seconds):
        variables = {"JOB_ID": job, "TASK_ID": "1", "RESTART_COUNT": run, "GPUS": card}
        environment = {f"GPUYARD_{name}": value for name, value in variables.items()} | {"HOSTNAME": "n1"}
        command = ["bash", "-c", SCRIPT, "job.sh", seconds]
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | environment)

    with start("1", "0", "a", "60") as first:
        until((tmp_path / "started").read_text)
        start("1", "1", "b", "0").wait()
        start("2", "0", "a", "0").wait()
        (tmp_path / "crashes/n1.a").write_text("\n")
    assert first.returncode == CRASH_STATUS
    start("1", "2", "a", "0").wait()
    assert (tmp_path / "violations").read_text().splitlines() == [
        "task 1.1 runs twice at once: run 1, and runs/1.1.0.0",
        "task 2.1 got a on n1, which another task has",
    ]
