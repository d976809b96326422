"""What it costs to record the jobs' use: on one machine, for short tasks, on 1,000 nodes, and on disk.

NVML is the stand-in under its real bindings, so the time that a real driver takes to answer is not in this.
The nodes' reports pass through a real API server. WINDOW_S, NODES, TASKS, ROUNDS and DAYS set the sizes.
"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.config.server import Config
from gpuyard.batch.service import Submission
from gpuyard.batch.stats.service import StatsService
from gpuyard.common.sample_times import DEFAULT_SAMPLE_S, SAMPLES_IN_A_REPORT
from gpuyard.hardware.sampling.samples import GpuUse, HolderSample
from gpuyard.kube import load_report
from gpuyard.kube.api import Api
from gpuyard.kube.load_report import HostLoad, LoadReport
from gpuyard.runners.kubernetes.nodes.source import ClusterNodes
from gpuyard.runners.kubernetes.sampling import ClusterSamples
from tests.batch.queue import Queue
from tests.benchmarks.results import Result, report
from tests.lab.cluster import Lab
from tests.stats.queue import Sampled
from tests.support.fake_runner import LAUNCH, FakeNodes, FakeRunner, h100_nodes, open_dispatcher, service_of
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import Yard

SIZES = {"WINDOW_S": 30, "NODES": 1000, "TASKS": 3000, "ROUNDS": 5, "DAYS": 31}
WINDOW_S, NODES, TASKS, ROUNDS, DAYS = (int(os.environ.get(name, size)) for name, size in SIZES.items())
REPORT_S = SAMPLES_IN_A_REPORT * DEFAULT_SAMPLE_S
CONFIG, RARELY = "slots = 32\ngpu_fractions = true\n", "sample_s = 3600"


def cpu_s(pid):
    """With that of its sampler, and without that of the scans, which have ended."""
    children = " ".join(file.read_text() for file in Path(f"/proc/{pid}").glob("task/*/children")).split()
    samplers = [each for each in children if b"nvml_samples" in Path("/proc", each, "cmdline").read_bytes()]
    stats = (Path(f"/proc/{each}/stat").read_text().split() for each in (pid, *samplers))
    return sum(int(words[13]) + int(words[14]) for words in stats) / os.sysconf("SC_CLK_TCK")


def cores_used(yard):
    pid = yard.client.request("GET", "/v1/server")["pid"]
    before = cpu_s(pid)
    time.sleep(WINDOW_S)
    return (cpu_s(pid) - before) / WINDOW_S


def start_long_jobs(yard, count, gpus):
    ids = [yard.submit("long", "exec sleep 9999", resources={"gpu": gpus})["id"] for _ in range(count)]
    until(lambda: all(yard.client.request("GET", f"/v1/jobs/{job}/stats")["hosts"] for job in ids))


def sampling_cost(folder):
    source = Path(__file__).parents[1] / "support/nvml_stand_in.c"
    subprocess.run(
        ["gcc", "-DGPUS=8", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    with closing(Yard(folder / "live", None, CONFIG + RARELY)) as yard:
        yard.variables |= {"LD_LIBRARY_PATH": str(folder), "STAND_IN_DOMAIN": f"{0x10000 + os.getpid():x}"}
        yard.variables["GPUYARD_STATE"] = str(folder / "state")
        yard.serve()
        start_long_jobs(yard, 8, "1")
        rest = cores_used(yard)
        yard.reconfigure(CONFIG)
        whole = cores_used(yard)
        yard.client.act("cancel", [], users=["*"])
        start_long_jobs(yard, 16, "0.5")
        shared = cores_used(yard)
    for title, cores in (("8 jobs", whole), ("16 halves", shared)):
        figures = f"the server and its sampler take {cores:.2%} of a core, and {rest:.2%} without samples"
        # A difference below the clock's resolution counts as that.
        percent = 100 * max(cores - rest, 0.01 / WINDOW_S)
        yield Result(f"Sampling 8 GPUs with {title}, % of a core", percent, 1, False, figures)


def short_task_cost(folder):
    machine = FakeMachine(folder / "box")
    for number in range(8):
        machine.nvidia(f"0000:a{number}:00.0", "20b5", "NVIDIA A100 80GB PCIe", 81920)
    quiet = {"kind": "batch", "stdout_path": "/dev/null", "merge_output": True, "command": ["true"]}
    seconds = {"": [], RARELY: []}
    with closing(Yard(folder / "short", machine.root, CONFIG)) as yard:
        yard.variables["GPUYARD_STATE"] = str(folder / "state")
        yard.serve()
        # Without it nothing would be sampled at all.
        start_long_jobs(yard, 1, "1")
        for turn in range(2 * ROUNDS):
            yard.reconfigure(CONFIG + (setting := ("", RARELY, RARELY, "")[turn % 4]))
            began = time.perf_counter()
            job = yard.submit("true", gpus=1, tasks=f"1-{TASKS}", **quiet)
            assert yard.client.wait(job["id"])["state"] == "succeeded"
            seconds[setting].append(time.perf_counter() - began)
    sampled, plain = (TASKS / statistics.median(each) for each in seconds.values())
    figures = f"{sampled:,.0f} tasks/s with samples, and {plain:,.0f} without"
    return Result("Short tasks' rate, against no sampling", sampled / plain, 0.97, True, figures)


class NamedPods(FakeRunner):
    def prepare(self, start):
        (grant,) = start.grants
        return super().prepare(start)._replace(runner_handle=f"gpuyard-{grant.node}-{grant.cards[0]}")


def made_up_sample(draw, gpu, at):
    use = GpuUse(
        gpu, 1, draw.randint(0, 100), draw.randint(1000, 80_000), draw.randint(60_000, 700_000) / 1000
    )
    return HolderSample(round(at, 3), [use], draw.randint(0, 8000) / 1000, draw.randint(1000, 99_000))


def made_up_report(draw, node):
    now, times = time.time(), range(1 - SAMPLES_IN_A_REPORT, 1)
    pods = {
        f"default/gpuyard-{node}-{gpu}-0": [
            made_up_sample(draw, gpu, now - 0.01 + at * DEFAULT_SAMPLE_S) for at in times
        ]
        for gpu in map(str, range(8))
    }
    host = HostLoad(load=50, used_memory_bytes=1 << 38, swap_bytes=0, used_swap_bytes=0)
    gpus = {f"0000:a{number}:00.0": (50, 40_000) for number in range(8)}
    return LoadReport(time=now, interval_s=DEFAULT_SAMPLE_S, host=host, gpus=gpus, pods=pods)


async def report_as_the_agents(state):
    api, draw, versions, began = Api(Path(state, "kubeconfig")), random.Random(1), {}, time.monotonic()
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{load_report.NAMESPACE}/leases"

    async def agent(number):
        for turn in range(1000):
            await asyncio.sleep(began + (turn + number / NODES) * REPORT_S - time.monotonic())
            metadata = load_report.lease_of(
                node := f"n{number}", "", made_up_report(draw, node)
            ).metadata.to_dict()
            # There are no Node objects, so an owner would have the Lease collected.
            metadata |= {"ownerReferences": [], "resourceVersion": versions.get(node)}
            method, path = ("PUT", f"{leases}/{metadata['name']}") if turn else ("POST", leases)
            versions[node] = (await api.request(method, path, {"metadata": metadata}))["metadata"][
                "resourceVersion"
            ]

    await asyncio.gather(*map(agent, range(NODES)))


async def serve_the_reports(state):
    """Every GPU has a job of its own, and each is so young that every report makes it due to be stored."""
    options = {"namespace": "default", "image": None, "slots": None}
    nodes = ClusterNodes(Api(Path(state, "kubeconfig")), Config(), "bench", options)
    await nodes.cache.load()
    async with open_dispatcher(Path(state, "jobs.db"), NamedPods(FakeNodes(h100_nodes(NODES)))) as dispatcher:
        await service_of(dispatcher).submit([Submission("job", JobOptions(gpus=1), LAUNCH)] * (8 * NODES))
        serving = asyncio.create_task(StatsService(dispatcher).run(ClusterSamples(nodes)))
        # A sample counts only if its job had begun a second before.
        await asyncio.sleep(1)
        with subprocess.Popen([sys.executable, "-m", __spec__.name, "report_as_the_agents", state]) as agents:
            while len(dispatcher.stats.live) < 8 * NODES:
                assert agents.poll() is None
                await asyncio.sleep(0.5)
            before, began = time.process_time(), time.time()
            await asyncio.sleep(WINDOW_S)
            cores = (time.process_time() - before) / (time.time() - began)
            fresh = sum(each.time > began for each in nodes.loads.reports.values())
            agents.kill()
        serving.cancel()
        await asyncio.wait([serving])
    print(json.dumps([cores, fresh]))


def cluster_cost(folder):
    lab = Lab(folder / "lab")
    try:
        lab.up(nodes=0)
        command = [lab.state / "in", sys.executable, "-m", __spec__.name, "serve_the_reports", lab.state]
        cores, fresh = json.loads(subprocess.check_output(command))
    finally:
        lab.down()
    figures = f"{8 * NODES:,} jobs, and {fresh:,} nodes' reports in {WINDOW_S} s"
    return Result(
        f"The server's load from {NODES:,} nodes' reports, % of a core", 100 * cores, 10, False, figures
    )


async def stored_size(folder):
    async with open_dispatcher(folder / "month.db", FakeRunner(FakeNodes(h100_nodes(1)))) as dispatcher:
        sampled, draw, execute = (
            Sampled(Queue(dispatcher)),
            random.Random(1),
            dispatcher.store.database.execute,
        )
        attempt = sampled.queue.attempt(await sampled.start(DAYS * 86400, gpus=1))
        pages, (grant,) = execute("PRAGMA page_count")[0][0], attempt.host_grants
        for hour in range(DAYS * 24):
            times = (attempt.allocation.start + hour * 3600 + at for at in range(10, 3601, 10))
            sampled.service.take(
                attempt, grant, [made_up_sample(draw, grant.cards[0], at) for at in times], 10
            )
            sampled.service.save(everything=True)
        kib = (execute("PRAGMA page_count")[0][0] - pages) * execute("PRAGMA page_size")[0][0] / 1024
        record_kib = len(execute("SELECT record FROM attempt_stats")[0][0]) / 1024
    figures = f"{record_kib:.1f} KiB are its record, and the rest its user's hourly sums"
    return Result(f"The database's growth from {DAYS} days on one GPU, KiB", kib, 100, False, figures)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        costs = [*sampling_cost(folder), short_task_cost(folder), cluster_cost(folder)]
        report("stats", [*costs, asyncio.run(stored_size(folder))])


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(globals()[sys.argv[1]](sys.argv[2]))
    else:
        main()
