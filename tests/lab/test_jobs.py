"""Jobs as pods, on real kubelets."""

import hashlib
import json
import os
import pty
import random
import shlex
import subprocess
import time
from collections import Counter

import pytest

from gpuyard.batch.runner import INPUT_CUT_OFF
from tests.lab import image
from tests.support.waiting import until
from tests.support.yard import GPUYARD, assert_refused

pytestmark = pytest.mark.xdist_group("one lab at a time")

GPUS = "echo $(cd /dev; echo nvidia[0-9]*)"
UNTIL_GO = "until [ -e go.$JOB_NAME ]; do sleep 0.1; done"


def outcomes(queue, job):
    return {each["task"]: (each["exit_status"], each["cause"]) for each in queue.records(job)}


def test_run_gets_its_gpu_its_environment_and_nothing_more(queue):
    script = f"""{GPUS}; pwd; printf '%s\\0\\377\\n' "$ODD" >&2; id -un
        grep -E '^(CapEff|NoNewPrivs)' /proc/self/status | cut -f2; ls /var/run/secrets 2> /dev/null
        df -m /dev/shm | awk 'END {{print $2}}'; echo "$CUDA_VISIBLE_DEVICES"; exit 7"""
    odd = "a 'b' $(c) \"d\"\n\\e é"
    command = f"gpuyard run --model a100 --memory 200M -- sh -c {shlex.quote(script)}"
    result = queue.sh(command, {"ODD": odd, "CUDA_VISIBLE_DEVICES": "5"}, text=False)
    gpus, *rest = result.stdout.decode().splitlines()
    assert (result.returncode, result.stderr) == (7, odd.encode() + b"\0\xff\n")
    assert gpus in ("nvidia0", "nvidia1")
    assert rest == [str(queue.shared), "root", "0" * 16, "1", "200", ""]
    assert "the best node has 2 x A100" in queue.sh("gpuyard run --gpus 4 --model a100 true").stderr
    assert {"n1", "n2", "n3"} <= set(queue.out("qhost; qstat -f; qconf -se n1").split())


def test_output_goes_to_shared_files_or_is_kept(queue):
    script = '#$ -l gpu=2,gpu_type=t4\necho "$JOB_NAME $HOSTNAME $SGE_GPU"; ' + GPUS + "; echo oops >&2"
    shared, kept = queue.qsub("shared", script, "-cwd"), queue.qsub("kept", script)
    stuck = queue.qsub("stuck", "true", "-cwd -o missing/out")
    assert [queue.client.wait(job)["state"] for job in (shared, kept)] == ["succeeded"] * 2
    assert (queue.shared / f"shared.o{shared}").read_text() == "shared n1 0,1\nnvidia0 nvidia1\n"
    assert (queue.shared / f"shared.e{shared}").read_text() == "oops\n"
    until(lambda: not queue.pods_of(kept))
    logs = queue.sh(f"gpuyard logs -f {kept}")
    assert (logs.stdout, logs.stderr) == ("kept n1 0,1\nnvidia0 nvidia1\n", "oops\n")
    assert f'can\'t open output file "{queue.shared}/missing/out"' in queue.client.wait(stuck)["reason"]


def test_an_arrays_tasks_share_pods_and_keep_their_own_results(queue):
    script = """echo "task $SGE_TASK_ID" $(ls $TMPDIR) $(pidof nc); touch $TMPDIR/junk
        case $SGE_TASK_ID in 3) exit 3 ;; 5) sleep 60 ;; 7) touch seven; sleep 60 ;; 9) nc -l & ;; esac
        stat -c %Z.%i /gpuyard-kit >> pods"""
    job = queue.qsub("sweep", script, "-cwd -o /nowhere -j y -t 1-40 -tc 2 -l gpu=1,gpu_type=a100,h_rt=4")
    until((queue.shared / "seven").exists)
    queue.out(f"qdel {job}.7")
    counts = queue.client.wait(job)["tasks"]
    assert (counts["succeeded"], counts["failed"], counts["cancelled"]) == (37, 2, 1)
    odd = {3: (3, None), 5: (137, "runtime"), 7: (137, None)}
    assert outcomes(queue, job) == dict.fromkeys(range(1, 41), (0, None)) | odd
    assert (
        queue.out(f"for task in 3 10 11 40; do gpuyard logs {job}.$task; done")
        == "task 3\ntask 10\ntask 11\ntask 40\n"
    )
    assert len(set((queue.shared / "pods").read_text().split())) <= 4


def test_an_array_gives_its_gpu_back_between_tasks(queue):
    sweep = queue.qsub(
        "long", "touch long.runs; sleep 0.1", "-cwd -o /dev/null -j y -t 1-9999 -l gpu=1,gpu_type=t4"
    )
    until((queue.shared / "long.runs").exists)
    urgent = queue.qsub("urgent", GPUS, "-p 10 -l gpu=2,gpu_type=t4")
    assert queue.client.wait(urgent)["state"] == "succeeded"
    assert {each["exit_status"] for each in queue.records(sweep)} == {0}
    assert queue.job("long")["tasks"]["pending"]


def test_fractions_share_a_claim_and_others_gpus_are_counted(queue, lab):
    lab.create_claiming_pod("tenant", "sleep 600 & wait", "n1", 'gpu.address == "0000:04:00.0"')
    lab.create_pod("rival", "sleep 600 & wait", {"nvidia.com/gpu": 2}, {})
    try:
        until(lambda: sum(gpu["free"] for node in queue.nodes().values() for gpu in node["gpus"]) == 1)
        halves = [queue.qsub(f"half{n}", f"{GPUS} >> halves; {UNTIL_GO}", "-cwd -l gpu=0.5") for n in (1, 2)]
        whole = queue.qsub("whole", "true", "-l gpu=1")
        until(lambda: (file := queue.shared / "halves").exists() and file.read_text() == "nvidia1\n" * 2)
        assert Counter(each["kind"] for each in queue.objects()) == {
            "Pod": 2,
            "Secret": 1,
            "ResourceClaim": 1,
        }
        assert "3 held by other pods" in queue.job("whole")["reason"]
    finally:
        lab.kubectl("delete", "pod/tenant", "pod/rival", "resourceclaim/tenant")
    assert queue.client.wait(whole)["state"] == "succeeded"
    queue.out("touch go.half1 go.half2")
    assert {queue.client.wait(job)["state"] for job in halves} == {"succeeded"}


@pytest.mark.slow
def test_a_drained_node_gets_no_new_pod(queue):
    first = queue.qsub("before", UNTIL_GO, "-cwd -l gpu=1,gpu_type=a100")
    queue.wait_for("before", "running")
    queue.out("gpuyard drain n2 --reason 'new cables'")
    try:
        second = queue.qsub("after", "true", "-l gpu=1,gpu_type=a100")
        queue.out("touch go.before")
        assert queue.client.wait(first)["state"] == "succeeded"
        assert ("new cables" in queue.job("after")["reason"], queue.pods_of(second)) == (True, [])
    finally:
        queue.out("gpuyard resume n2")
    assert queue.client.wait(second)["state"] == "succeeded"


def test_troubles_become_plain_reasons(queue):
    missing = queue.qsub("missing", "true", "-l docker_images=localhost/missing:1")
    greedy = queue.qsub("greedy", "exec tail /dev/zero", "-l mem=30M")
    assert "the image localhost/missing:1 can't be pulled" in queue.client.wait(missing)["reason"]
    assert queue.client.wait(greedy)["reason"] == "it went over its 30 MiB of memory"
    assert_refused(queue.sh("gpuyard run --volume /etc:/host true"), "/etc can't be mounted", "host_paths")


def test_two_nodes_exchange_data(queue):
    script = """
        if [ $PET_NODE_RANK = 0 ]; then
          nc -l -p $PET_MASTER_PORT -e sh -c 'echo "ping from $HOSTNAME"; head -n 1 >&2'
        else
          reply='head -n 1 >&2; echo "pong from $HOSTNAME of $PET_NNODES"'
          until nc $PET_MASTER_ADDR $PET_MASTER_PORT -e sh -c "$reply"
          do sleep 0.1; done 2>&1 | grep ping
        fi"""
    job = queue.qsub("pair", script, "-cwd -j y -pe torch 16 -l gpu=2")
    assert queue.client.wait(job)["state"] == "succeeded"
    (record,) = queue.records(job)
    first, second = record["hosts"]
    lines = (queue.shared / f"pair.o{job}").read_text().splitlines()
    assert sorted(lines) == [f"ping from {first}", f"pong from {second} of 2"]


def test_ranks_start_in_an_image_with_only_a_shell(queue, lab, tmp_path):
    archive = image.write_bare_image(tmp_path)
    for node in ("n1", "n2"):
        lab.import_image(node, archive)
    script = """export WORD="it's"
        while read -r host slots queue _; do
          "$SGE_ROOT/bin/$ARC/qrsh" -inherit -nostdin -V $host \\
            'echo "$WORD" $HOSTNAME 100%; printf -- -x >&2; exit 5'
          echo "$? $slots ${queue#*@}"; last=$host
        done < $PE_HOSTFILE
        GPUYARD_GPU_ADDRESSES=mine qrsh -inherit -V $last '[ "$GPUYARD_GPU_ADDRESSES" != mine ]' || exit 2
        qrsh -inherit n3 true"""
    job = queue.qsub("ranks", script, f"-pe mpi 16 -l gpu=1,docker_images={image.BARE}")
    assert queue.client.wait(job)["exit_status"] == 1
    logs = queue.sh(f"gpuyard logs {job}")
    assert logs.stdout == "".join(
        f"it's {node} 100%\n5 8 {node}\n" for node in queue.records(job)[0]["hosts"]
    )
    assert logs.stderr == f"-x-xqrsh: job {job} has no slots on n3; see $PE_HOSTFILE\n"


def test_one_failed_member_ends_the_gang(queue):
    job = queue.qsub(
        "broken", '[ $NODE_RANK = 0 ] && sleep 600; echo "it broke"; exit 9', "-pe torch 16 -l gpu=1"
    )
    ended, member = queue.client.wait(job), queue.records(job)[0]["hosts"][1]
    assert (ended["exit_status"], ended["reason"]) == (9, f"its member on {member} ended with status 9")
    assert queue.out(f"gpuyard logs {job}") == "it broke\n"


@pytest.mark.slow
def test_a_gang_that_cannot_gather_goes_back_whole(queue, lab):
    queue.reconfigure(queue.config("gangs.timeout_s = 5"))
    lab.on_node("n2", "kill -STOP $(cat /run/kubelet.pid)")
    try:
        job = queue.qsub("late", "echo $HOSTNAME >> late.runs", "-cwd -pe torch 16 -l gpu=1")
        until(lambda: "did not start within 5 s" in (queue.job("late")["reason"] or ""))
        assert (queue.job("late")["state"], (queue.shared / "late.runs").exists()) == ("pending", False)
    finally:
        lab.on_node("n2", "kill -CONT $(cat /run/kubelet.pid)")
        queue.reconfigure(queue.config())
    assert queue.client.wait(job)["state"] == "succeeded"
    assert (len(queue.records(job)), sorted((queue.shared / "late.runs").read_text().split())) == (
        1,
        ["n1", "n2"],
    )


@pytest.mark.slow
def test_a_pod_that_loses_the_race_for_its_node_is_no_failure(queue, lab):
    lab.control("stop-scheduler")
    try:
        job = queue.qsub("loser", "true", "-l gpu=2,gpu_type=a100")
        until(lambda: queue.pods_of(job))
        lab.create_pod("winner", "sleep 600 & wait", {"nvidia.com/gpu": 1}, {}, node="n2")
    finally:
        lab.control("restart-scheduler")
    queue.await_reason("loser", "1 held by other pods")
    lab.kubectl("delete", "pod", "winner")
    assert queue.client.wait(job)["state"] == "succeeded"
    assert [each["attempt"] for each in queue.records(job)] == [1]


def test_standard_input_reaches_a_job_unchanged(queue):
    data = b"-\\n'%s\0" + random.Random(0).randbytes(700_000)
    (queue.shared / "input").write_bytes(data)
    lines = queue.out("""cat input | gpuyard run -- md5sum
        seq 100 | qrsh wc -l
        yes | gpuyard run --gpus 0 -- head -n 1""")
    assert lines.split() == [hashlib.md5(data).hexdigest(), "-", "100", "y"]


@pytest.mark.slow
def test_a_job_that_needs_the_input_of_a_dead_client_fails_and_one_that_does_not_goes_on(queue):
    scripts = {"fed": "cat > fed", "unfed": "wc -l", "busy": "x=$(until [ -e go.busy ]; do sleep 1; done)"}
    clients = {}
    for name, script in scripts.items():
        command = [GPUYARD, "run", "--name", name, "--", "sh", "-c", script]
        options = {"program": queue.lab.state / "in", "stdin": subprocess.PIPE, "cwd": queue.shared}
        clients[name] = queue.start(*command, **options)
        queue.wait_for(name, "running")
    print("half", file=clients["fed"].stdin, flush=True)
    until(lambda: (file := queue.shared / "fed").exists() and file.read_text() == "half\n")
    for name in reversed(clients):
        clients[name].kill()
    for name in ("fed", "unfed"):
        ended = queue.client.wait(queue.job(name)["id"], 120)
        assert (ended["state"], ended["reason"]) == ("failed", INPUT_CUT_OFF)
    queue.out("touch go.busy")
    assert queue.client.wait(queue.job("busy")["id"])["state"] == "succeeded"


@pytest.mark.slow
def test_a_job_fails_at_the_output_cap(queue):
    queue.reconfigure("max_output_mib = 1" + queue.config())
    try:
        script = "head -c 3000000 /dev/zero"
        jobs = [queue.qsub("ended", script), queue.qsub("endless", f"{script}; sleep 600")]
        for ended in map(queue.client.wait, jobs):
            assert (ended["state"], "over the 1 MiB" in ended["reason"]) == ("failed", True)
    finally:
        queue.reconfigure(queue.config())


@pytest.mark.slow
def test_output_waits_in_its_pod_for_room_and_is_missed_if_the_pod_goes(queue, lab):
    spool = queue.home.spool
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", spool], check=True)
    try:
        (spool / "ballast").write_bytes(bytes(4 << 20))
        kept, lost = (queue.qsub(name, "seq 10000") for name in ("patient", "unlucky"))
        for name in ("patient", "unlucky"):
            until(lambda name=name: "output waits in its pod" in (queue.job(name)["reason"] or ""))
        lab.kubectl("delete", "pod", "--grace-period=1", "-l", f"gpuyard.io/job={lost}")
        assert queue.client.wait(lost)["state"] == "failed"
        room_at = time.time()
        (spool / "ballast").unlink()
        ended = queue.client.wait(kept)
        assert (ended["state"], ended["ended_at"] < room_at) == ("succeeded", True)
        assert queue.out(f"gpuyard logs {kept}") == queue.out("seq 10000")
    finally:
        subprocess.run(["umount", "--lazy", spool], check=True)


@pytest.mark.slow
def test_a_job_is_not_charged_for_fetching_its_large_output(queue):
    job = queue.qsub("large", "dd if=/dev/zero bs=1M count=200; touch large.ended", "-cwd -o /kept -l gpu=1")
    ended = queue.client.wait(job)
    waited_s = time.time() - (queue.shared / "large.ended").stat().st_mtime
    print(f"its GPU was free {waited_s:.1f} s after its end")
    assert time.time() - ended["ended_at"] > waited_s / 2
    assert queue.out(f"gpuyard logs {job} | wc -c") == f"{200 << 20}\n"


def test_qrsh_gives_a_shell(queue):
    screen, line = pty.openpty()
    os.set_blocking(screen, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), line)
    shell = queue.start(GPUYARD.with_name("qrsh"), "-l", "gpu=1", program=queue.lab.state / "in", **streams)
    shown = bytearray()

    def shows(text):
        while True:
            try:
                shown.extend(os.read(screen, 4096))
            except BlockingIOError:
                return text in shown

    until(lambda: shows(b"# "))
    os.write(screen, b"sh -c 'tty; exec sleep 600'\n")
    until(lambda: shows(b"/dev/pts/"))
    os.write(screen, b"\x03exit 3\n")
    assert shell.wait(60) == 3
    os.close(screen)
    os.close(line)


def test_demand_for_a_pool_that_can_grow_is_shown_and_then_met(queue, lab):
    assert queue.sh("gpuyard run --gpus 8 --model h100 true").returncode == 1
    pools = """max_demand_pods = 3
        pools.big = {gpu = "H100", gpus_per_node = 8, max_nodes = 5}
        pools.claimed = {gpu = "L4", gpus_per_node = 2, max_nodes = 1, dra = true}
        pools.cpu.max_nodes = 1"""
    queue.reconfigure(queue.config(pools))
    try:
        big = queue.qsub("big", "true", "-t 1-100 -l gpu=8,gpu_type=h100")
        pods = until(lambda: len(found := queue.objects("pods")) == 3 and found)
        assert queue.job("big")["reason"] == "it waits for pool big to grow"
        for spec in (pod["spec"] for pod in pods):
            assert (spec["priority"], spec["nodeSelector"], "affinity" in spec) == (
                -5,
                {"gpuyard.io/pool": "big"},
                False,
            )
            assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
        queue.out(f"qdel {big}")
        claimer = queue.qsub("claimer", "true", "-l gpu=2,gpu_type=l4")
        (claim,) = until(lambda: queue.objects("resourceclaims"))
        classes = [each["exactly"]["deviceClassName"] for each in claim["spec"]["devices"]["requests"]]
        assert classes == ["gpu.gpuyard.io"] * 2
        queue.out(f"qdel {claimer}")
        until(lambda: not queue.objects("pods"))

        # In an autoscaler's place: the node that joins the pool is one that was shut out.
        for node in ("n1", "n2", "n3"):
            lab.kubectl("cordon", node)
        small = queue.qsub("small", "true")
        until(lambda: "gpuyard.io/demand" in json.dumps(queue.objects("pods")))
        lab.kubectl("label", "node", "n3", "gpuyard.io/pool=cpu")
        lab.kubectl("uncordon", "n3")
        assert queue.client.wait(small)["state"] == "succeeded"
        assert set(queue.nodes()) == {"n1", "n2", "n3"}
    finally:
        lab.kubectl("uncordon", "n1", "n2", "n3")
        lab.kubectl("label", "node", "n3", "gpuyard.io/pool-")
        queue.reconfigure(queue.config())
