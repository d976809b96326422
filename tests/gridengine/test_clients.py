"""Workflow tools that were written for Grid Engine, unmodified, on loopback."""

import pytest

from tests.support.requirements import require_tool
from tests.support.waiting import until
from tests.tools.table import CLIENTS

DASK = """
import os
from dask.distributed import Client
from dask_jobqueue import SGECluster

scheduler = {"host": "127.0.0.1", "dashboard_address": None}
worker = {"worker_extra_args": ["--host", "127.0.0.1", "--no-dashboard"], "nanny": False}
queue = {"queue": "all.q", "walltime": "00:10:00", "resource_spec": "gpu=1,m_mem_free=1G"}
queue["log_directory"] = "logs"
size = {"n_workers": 1, "cores": 1, "memory": "1GB"}
with SGECluster(scheduler_options=scheduler, **size, **worker, **queue) as cluster:
    with Client(cluster) as client:
        print(client.submit(sum, range(10)).result(), client.submit(os.getenv, "SGE_HGR_gpu").result())
"""
PARSL = """
import os, parsl
from parsl.executors import HighThroughputExecutor
from parsl.providers import GridEngineProvider

@parsl.python_app
def work(number):
    import os
    return number * 2, os.environ["SGE_HGR_gpu"]

provider = GridEngineProvider(
    queue="all.q", scheduler_options="#$ -l gpu=2", worker_init=f"export PATH={os.environ['PATH']}"
)
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
with parsl.load(parsl.Config([executor], usage_tracking=0)):
    print(*work(21).result(), *(status.state.name for status in provider.status(list(provider.resources))))
"""
SNAKEFILE = """
rule all:
    input: expand("{part}.txt", part=["a", "b"])

rule part:
    output: "{part}.txt"
    resources: runtime=10, mem_mb=2000
    shell: "echo {wildcards.part} $QUEUE > {output}"
"""


@pytest.fixture
def programs():
    return require_tool(CLIENTS) / "bin"


def test_dask_jobqueue(yard, programs):
    (yard.folder / "main.py").write_text(DASK)
    assert yard.out(f"{programs}/python main.py") == "45 0\n"
    assert yard.wait_for("dask-worker", "cancelled")["request"]["runtime_s"] == 600


def test_parsl(yard, programs):
    (yard.folder / "main.py").write_text(PARSL)
    assert yard.out(f"PATH={programs}:$PATH python main.py") == "42 0 2 RUNNING\n"
    until(lambda: [job["ended_at"] is not None for job in yard.jobs()] == [True])


@pytest.mark.slow
def test_snakemake(yard, programs):
    (yard.folder / "Snakefile").write_text(SNAKEFILE)
    pace = "--sge-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    yard.out(f"{programs}/snakemake --executor sge --jobs 2 {pace}")
    assert yard.out("cat a.txt b.txt") == "a all.q\nb all.q\n"
    assert sum(job["tasks"]["succeeded"] for job in yard.jobs()) == 2
