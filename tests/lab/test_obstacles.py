"""Trouble that is not a job's own makes it wait, and leaves the other jobs alone."""

import asyncio
import json
import re
import subprocess
from collections import Counter
from contextlib import closing

import httpx2
import pytest
import yaml

from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.config.server import Config
from gpuyard.batch.service import Submission
from gpuyard.batch.state import active_jobs
from gpuyard.batch.storage.jobs import Store
from gpuyard.jobs.home import Home
from gpuyard.runners.kubernetes import connection
from gpuyard.runners.kubernetes.pods import refusals
from gpuyard.server.runner_choice import RunnerOptions, open_queue
from gpuyard.spec.chart import CHART
from tests.lab.cluster_yard import BUSYBOX, ClusterYard
from tests.support.fake_runner import service_of
from tests.support.waiting import until
from tests.tools.table import LAB

pytestmark = pytest.mark.xdist_group("one lab at a time")

UNTIL_GO = "until [ -e go.$JOB_NAME ]; do sleep 0.1; done"
NAMESPACE = "confined-jobs"
CONFINED = '[kubernetes]\ncpus_per_slot = 0.25\nimage_pull_policy = "Never"'


def states(yard, *jobs):
    return [yard.client.wait(job, 90)["state"] for job in jobs]


class FailingCalls:
    """Each kind of call fails the first time, in the way given."""

    def __init__(self, send, failure):
        self.failed, self._send, self._failure = set(), send, failure

    async def __call__(self, transport, request):
        path = re.sub(r"/gpuyard-[^/]+", "", request.url.path)
        call = "WATCH" if "watch" in request.url.params else request.method, path.rpartition("/")[2]
        if call in self.failed:
            return await self._send(transport, request)
        self.failed.add(call)
        if self._failure != "lost answer":
            return httpx2.Response(self._failure, json={"message": "not now"})
        await (await self._send(transport, request)).aclose()
        raise httpx2.ReadError("the connection was reset")


@pytest.mark.parametrize(
    "failure", [403, *(pytest.param(each, marks=pytest.mark.slow) for each in ("lost answer", 500))]
)
def test_a_job_runs_once_although_each_call_fails_in_turn(
    queue, lab, in_lab_network, tmp_path, monkeypatch, failure
):
    calls = FailingCalls(httpx2.AsyncHTTPTransport.handle_async_request, failure)
    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", lambda *both: calls(*both))
    for module, name in (
        (active_jobs, "LONGEST_DEFERRAL_S"),
        (refusals, "_LONGEST_PAUSE_S"),
        (connection, "RENEW_S"),
    ):
        monkeypatch.setattr(module, name, 0.2)
    (home := Home(tmp_path / "home")).prepare()
    volume = {"path": str(tmp_path), "host_path": str(tmp_path)}
    config = Config(kubernetes={"image_pull_policy": "Never", "volumes": [volume], "cpus_per_slot": 0.25})
    cluster = {"kubeconfig": str(lab.state / "kubeconfig"), "namespace": "default", "image": BUSYBOX}
    launch = {"command": ["sh", "-c", "echo x >> runs"], "cwd": str(tmp_path)}

    async def scenario(store):
        async with open_queue(home, store, config, RunnerOptions(cluster=cluster)) as opened:
            watchers, dispatcher = asyncio.gather(*(each() for each in opened.watchers)), opened.dispatcher
            submission = Submission("job", JobOptions(gpus=1, model="t4"), launch)
            (job,), _ = await service_of(dispatcher).submit([submission])
            async with asyncio.timeout(90):
                while not dispatcher.job(job).ended_at or dispatcher.runner.manager.pods:
                    await asyncio.sleep(0.05)
            assert watchers.cancel()
            return dispatcher.job(job).state, store.history.last_attempt(job, 1)

    with closing(Store(home.database)) as store:
        store.save_cluster(cluster)
        assert asyncio.run(scenario(store)) == ("succeeded", 1)
    assert (tmp_path / "runs").read_text() == "x\n"
    assert calls.failed >= {
        *((method, "leases") for method in ("GET", "POST", "PUT")),
        *((method, kind) for method in ("GET", "WATCH") for kind in ("nodes", "pods", "resourceslices")),
        *((method, kind) for method in ("POST", "DELETE") for kind in ("secrets", "resourceclaims", "pods")),
        ("GET", "exec"),
    }


class ConfinedYard(ClusterYard):
    """A server that has only the Helm chart's rights, in a namespace of its own."""

    def __init__(self, lab, folder):
        super().__init__(lab, folder)
        self.home.config.write_text(CONFINED)
        self.kubeconfig = folder / "kubeconfig"
        command = [LAB.folder / "bin/helm", "template", "confined", CHART, "--namespace=default"]
        command += [
            "--kubeconfig",
            lab.state / "kubeconfig",
            "--set=server.enabled=true,image.repository=none",
        ]
        text = subprocess.check_output([*command, "--show-only=templates/server-rights.yaml"])
        self.rights = {
            (each["kind"], each["metadata"].get("namespace")): each
            for each in yaml.safe_load_all(text)
            if each["kind"] != "PriorityClass"
        }
        lab.create(*self.rights.values())
        self.write_token()

    def kubectl(self, *arguments, **options):
        return self.lab.kubectl("-n", NAMESPACE, *arguments, **options)

    def write_token(self):
        account = self.rights["ServiceAccount", None]["metadata"]["name"]
        self.lab.kubectl("create", "secret", "generic", "token-lifetime")
        binding = ["--bound-object-kind=Secret", "--bound-object-name=token-lifetime"]
        token = self.lab.kubectl("create", "token", account, *binding).strip()
        config = yaml.safe_load((self.lab.state / "kubeconfig").read_text())
        config["users"][0]["user"]["token"], config["contexts"][0]["context"]["namespace"] = token, NAMESPACE
        self.kubeconfig.write_text(json.dumps(config))

    def revoke_token(self):
        self.lab.kubectl("delete", "secret", "token-lifetime")

    def set_quota(self, hard):
        self.kubectl("create", "quota", "quota", f"--hard={hard}")
        until(lambda: "used" in self.kubectl("get", "quota", "-o", "json"))

    def refused_pods(self):
        metrics = self.lab.kubectl("get", "--raw", "/metrics")
        pattern = r'^apiserver_request_total\{code="403".*resource="pods".*verb="POST".*\} (\d+)'
        return sum(map(int, re.findall(pattern, metrics, re.MULTILINE)))


@pytest.fixture(scope="module")
def confined_server(served, lab, tmp_path_factory):
    yard = ConfinedYard(lab, tmp_path_factory.mktemp("confined"))
    yard.start_server()
    yield yard
    yard.close()
    yard.revoke_token()
    lab.kubectl("delete", "--wait=false", "-f", "-", input=yaml.safe_dump_all(yard.rights.values()))


@pytest.fixture
def confined(confined_server):
    yield confined_server
    confined_server.kubectl("delete", "quota,limitrange", "--all")
    confined_server.client.act("cancel", [], users=["*"])
    confined_server.assert_nothing_is_left()


def test_pods_meet_a_quota_and_a_limit_range(confined):
    confined.set_quota("limits.memory=2Gi,limits.cpu=4,requests.memory=2Gi")
    limits = [{"type": "Container", "default": {"cpu": "100m"}, "maxLimitRequestRatio": {"memory": "2"}}]
    metadata = {"name": "range", "namespace": NAMESPACE}
    confined.lab.create(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": {"limits": limits}}
    )
    limit = confined.out("gpuyard run -- cat /sys/fs/cgroup/memory/memory.limit_in_bytes")
    assert limit == f"{1 << 30}\n"


@pytest.mark.slow
def test_the_restricted_policy_objects_only_to_root_whose_job_waits(confined):
    label = "pod-security.kubernetes.io/enforce"
    confined.kubectl("label", "namespace", NAMESPACE, f"{label}=restricted")
    try:
        job = confined.qsub("restricted", "true", "-l gpu=1")
        reason = confined.await_reason("restricted", "violates PodSecurity")
        assert re.findall(r"[:,] ([^:,(]+) \(", reason) == ["runAsNonRoot != true", "runAsUser=0"]
    finally:
        confined.kubectl("label", "namespace", NAMESPACE, f"{label}-")
    assert states(confined, job) == ["succeeded"]


def test_jobs_over_a_quota_wait_without_holding_up_others_or_asking_again_and_again(confined):
    confined.set_quota("requests.nvidia.com/gpu=0")
    before = confined.refused_pods()
    jobs = [confined.submit(f"over{n}", "true", gpus=2, model="a100")["id"] for n in range(30)]
    confined.await_reason("over29", "exceeded quota")
    assert states(confined, confined.qsub("other", "true", "-l h=n2")) == ["succeeded"]
    assert Counter(job["state"] for job in confined.jobs() if job["id"] in jobs) == {"pending": 30}
    assert 0 < confined.refused_pods() - before < 30
    confined.client.act("cancel", list(map(str, jobs[1:])))
    confined.kubectl("delete", "quota", "--all")
    assert states(confined, jobs[0]) == ["succeeded"]


@pytest.mark.slow
def test_jobs_wait_for_a_missing_role_binding(confined):
    confined.kubectl("delete", "rolebinding", "--all")
    try:
        until(lambda: "on leases in the namespace" in confined.health())
        job = confined.qsub("unbound", "true")
        confined.await_reason("unbound", "check its Role and RoleBinding")
    finally:
        confined.lab.create(confined.rights["RoleBinding", NAMESPACE])
    assert states(confined, job) == ["succeeded"]


def test_jobs_wait_while_the_token_is_invalid_and_run_with_the_next(confined):
    confined.revoke_token()
    try:
        until(lambda: confined.health().endswith("503"))
        job = confined.qsub("expired", "true")
        confined.await_reason("expired", "check the kubeconfig's credentials")
    finally:
        confined.write_token()
    assert (states(confined, job), confined.health()[-3:]) == (["succeeded"], "200")


@pytest.mark.slow
def test_a_deleted_secret_is_made_again(queue, lab):
    first = queue.qsub("first", UNTIL_GO, "-cwd")
    queue.wait_for("first", "running")
    lab.kubectl("delete", "secret", "-l", "gpuyard.io/server")
    elsewhere = "n1" if queue.pods_of(first)[0]["spec"]["nodeName"] != "n1" else "n2"
    assert (
        states(queue, queue.qsub("second", "touch go.first", f"-cwd -l h={elsewhere}"), first)
        == ["succeeded"] * 2
    )


@pytest.mark.slow
def test_a_pod_that_stays_terminating_does_not_block_its_node(queue, lab):
    first = queue.qsub("sticky", UNTIL_GO, "-cwd -l gpu=2,gpu_type=a100")
    queue.wait_for("sticky", "running")
    pod = queue.pods_of(first)[0]["metadata"]["name"]
    lab.kubectl("patch", "pod", pod, "-p", '{"metadata": {"finalizers": ["example.com/keep"]}}')
    try:
        queue.out("touch go.sticky")
        assert states(queue, first, queue.qsub("next", "true", "-l gpu=2,gpu_type=a100")) == ["succeeded"] * 2
    finally:
        lab.kubectl("patch", "pod", pod, "-p", '{"metadata": {"finalizers": null}}')


@pytest.mark.slow
def test_a_copy_of_the_home_is_refused_and_a_restored_one_keeps_the_jobs_it_lacks(queue, lab, tmp_path):
    with (
        closing(ClusterYard(lab, tmp_path / "first")) as first,
        closing(ClusterYard(lab, tmp_path / "copy")) as copy,
    ):
        first.start_server()
        script = f"echo $SGE_TASK_ID >> runs; [ $SGE_TASK_ID = 2 ] || JOB_NAME=one; {UNTIL_GO}"
        array = first.qsub("two", script, "-cwd -r n -t 1-2 -tc 1")
        first.wait_for("two", "running")
        first.out(f"gpuyard backup {tmp_path}/backup; touch go.one")
        late = first.qsub("late", f"{UNTIL_GO}; echo kept; exit 4", "-cwd -o /kept -l gpu=2,gpu_type=t4")
        first.wait_for("late", "running")
        until(lambda: (first.shared / "runs").read_text() == "1\n2\n")
        copy.out(f"gpuyard restore {tmp_path}/backup")
        assert not copy.try_to_serve()
        assert "runs from a copy of this home" in copy.log().splitlines()[-1]

        first.out("gpuyard stop")
        copy.start_server()
        until(
            lambda: all(
                f"a task of job {job} that the database has no" in copy.log() for job in (array, late)
            )
        )
        waiting = copy.qsub("waiting", "true", "-l gpu=1,gpu_type=t4")
        assert waiting > late
        copy.await_reason("waiting", "2 held by other pods")
        first.out("touch go.late go.two")
        assert states(copy, waiting) == ["succeeded"]
        folder = re.search(rf"job {late} has ended with status 4; its output is in (.*)", copy.log())[1]
        assert (tmp_path / folder / "stdout").read_text() == "kept\n"
        copy.assert_nothing_is_left()
        assert (first.shared / "runs").read_text() == "1\n2\n"


def test_no_later_task_of_an_array_starts_on_a_gpu_that_has_failed(queue, lab):
    machine = queue.folder.parent / "n2"
    # The fifth task makes its own GPU fail, and whatever runs on that one afterwards fails too.
    script = """gpu=$(cd /dev; echo nvidia[0-9]); echo $gpu >> used
        if [ $SGE_TASK_ID = 5 ]; then echo $gpu > broken; until [ -e logged ]; do sleep 0.05; done; fi
        ! grep -qs $gpu broken"""
    job = queue.qsub("sweep", script, "-cwd -o /dev/null -j y -t 1-20 -tc 1 -l gpu=1,gpu_type=a100")
    broken = until(lambda: (file := queue.shared / "broken").exists() and file.read_text().strip())
    address = {"nvidia0": "0000:04:00", "nvidia1": "0000:05:00"}[broken]
    with (machine / "dmesg").open("a") as log:
        log.write(
            f"[ 1843.308145] NVRM: Xid (PCI:{address}): 79, pid='<unknown>', GPU has fallen off the bus.\n"
        )
    (queue.shared / "logged").touch()
    try:
        counts = queue.client.wait(job, 90)["tasks"]
        assert (counts["succeeded"], counts["failed"]) == (19, 1)
        assert broken not in (queue.shared / "used").read_text().split()[5:]
    finally:
        subprocess.run(lab.command("n2", machine, "gpu", "enable", f"{address}.0"), check=True)
