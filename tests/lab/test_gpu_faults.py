"""A line in a node's `dmesg`, and the jobs in pods there. n1 has DRA, and n2 the device plugin."""

import subprocess

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("one lab at a time")

ADDRESSES = {"nvidia0": "0000:04:00.0", "nvidia1": "0000:05:00.0"}
SCRIPT = """echo "$RESTARTED $HOSTNAME $(cd /dev; echo nvidia[0-9])" >> $JOB_ID.runs
[ $RESTARTED = 1 ] && exit
until [ -e $JOB_ID.end ]; do sleep 0.1; done; status=$(cat $JOB_ID.end); rm $JOB_ID.end; exit $status"""


@pytest.fixture
def log_xid(queue, lab):
    broken = []

    def log(node, address):
        broken.append((node, machine := queue.folder.parent / node, address))
        with (machine / "dmesg").open("a") as file:
            file.write(f"[ 1843.308145] NVRM: Xid (PCI:{address[:-2]}): 119, pid=1, Timeout\n")

    yield log
    for node, machine, address in broken:
        subprocess.run(lab.command(node, machine, "gpu", "enable", address), check=True)
    queue.end_all_jobs()
    until(lambda: sum(gpu["free"] for node in queue.nodes().values() for gpu in node["gpus"]) == 4)


def runs(queue, job, count=1):
    """RESTARTED, the node and the card of each run, once there are so many."""
    file = queue.shared / f"{job}.runs"
    until(lambda: file.exists() and file.read_text().count("\n") >= count)
    return [
        (flag, node, ADDRESSES[card]) for flag, node, card in map(str.split, file.read_text().splitlines())
    ]


def end(queue, job, status):
    (queue.shared / "status").write_text(str(status))
    (queue.shared / "status").rename(queue.shared / f"{job}.end")


def qsub(queue, options):
    return queue.qsub("job", SCRIPT, f"-cwd -o /dev/null -j y -l gpu=1 {options}")


@pytest.mark.parametrize("node", ["n2", pytest.param("n1", marks=pytest.mark.slow)])
def test_only_the_holder_is_ended_and_it_runs_again_on_another_card(queue, log_xid, node):
    other, struck = qsub(queue, f"-r n -l h={node}"), qsub(queue, f"-r y -l h={node}")
    ((_, _, good),), ((_, _, bad),) = runs(queue, other), runs(queue, struck)
    log_xid(node, bad)
    (record,) = until(lambda: queue.records(struck))
    assert record["cause"] == "hardware"
    assert f"GPU {bad} on {node}: it reported Xid 119" in record["reason"]
    end(queue, other, 0)
    assert [queue.client.wait(job, 120)["state"] for job in (other, struck)] == ["succeeded"] * 2
    assert runs(queue, struck) == [("0", node, bad), ("1", node, good)]


@pytest.mark.slow
def test_a_fault_of_one_member_moves_the_whole_gang(queue, log_xid):
    job = qsub(queue, "-r y -pe torch 16")
    first = runs(queue, job, 2)
    member = queue.client.request("GET", f"/v1/jobs/{job}")["hosts"][1]
    log_xid(*(bad := next(each[1:] for each in first if each[1] == member)))
    assert queue.client.wait(job, 120)["state"] == "succeeded"
    second = runs(queue, job, 4)[2:]
    assert sorted(each[:2] for each in second) == [("1", "n1"), ("1", "n2")]
    assert bad not in [each[1:] for each in second]
    assert [each["cause"] for each in queue.records(job)] == ["hardware", None]


@pytest.mark.slow
def test_a_job_that_has_failed_is_matched_with_a_later_line(queue, log_xid):
    job = qsub(queue, "-r n -l h=n2")
    ((_, _, card),) = runs(queue, job)
    end(queue, job, 7)
    until(lambda: not (queue.shared / f"{job}.end").exists())
    log_xid("n2", card)
    ended = queue.client.wait(job, 120)
    assert (ended["state"], ended["cause"], ended["exit_status"]) == ("failed", "hardware", 7)
