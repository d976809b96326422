"""What takes longer with ten times the history. JOBS sets the usual history, and ROUNDS the repeats.

The usual history is five weeks of 50 users. The large one is a year of the same.
"""

import asyncio
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.service import Submission
from gpuyard.batch.storage.jobs import Store
from gpuyard.jobs.types import ExitResult
from gpuyard.scheduler.policy import DAY_S
from tests.benchmarks.results import Result, report
from tests.support.fake_runner import fake_runner, open_dispatcher, service_of, someone
from tests.support.machines import a100_box
from tests.support.yard import Yard

JOBS, ROUNDS = int(os.environ.get("JOBS", "100000")), int(os.environ.get("ROUNDS", "7"))
USUAL_DAYS, USERS, SAMPLE = 36.5, 50, 500
USAGE = {"utime": 812.3, "stime": 20.11, "maxrss": 3012908, "minflt": 650210.0, "nvcsw": 8121.0}


async def run_sample(database):
    """Jobs that go through the real dispatcher and store."""
    async with open_dispatcher(database, runner := fake_runner(SAMPLE // 2)) as dispatcher:
        for number in range(SAMPLE):
            launch = {
                "command": ["--seed", str(number)],
                "cwd": f"/home/user{number % USERS}/experiments",
                "script": f"#!/bin/sh\npython train{number % USERS}.py\n",
                "environment": {f"V{each}": "x" * 60 for each in range(50)},
            }
            options = JobOptions(gpus=(1, 1, 2, 4)[number % 4], runtime_s=2 * 86400)
            submission = Submission("train", options, launch, os.urandom(16).hex())
            await service_of(dispatcher, someone(f"user{number % USERS}")).submit([submission])
        await dispatcher.execute(lambda: None)
        for attempt in list(runner.running.values()):
            runner.end(attempt, ExitResult(0, usage=USAGE))
        await dispatcher.execute(lambda: None)
        assert not dispatcher.state.jobs


def fill(database, count, days):
    """Copy the sample's rows, with other ids, names and times. Most run for minutes, and some for a day."""
    asyncio.run(run_sample(database))
    with closing(Store(database)) as store, store.transaction():
        execute, now = store.database.execute, time.time()
        execute("PRAGMA cache_size = -500000")
        execute(
            "CREATE TEMP TABLE copy AS WITH RECURSIVE ids(new) AS"
            f" (SELECT {SAMPLE + 1} UNION ALL SELECT new + 1 FROM ids WHERE new < {count})"
            f" SELECT new, new % {SAMPLE} + 1 AS old,"
            f" {now} - ({count} - new) * {days * DAY_S / count} AS stop,"
            " CASE WHEN new % 97 = 0 THEN 86400 ELSE 60 + new * 7919 % 3000 END AS ran_s FROM ids"
        )
        changes = {
            "job": {
                "id": "new",
                "name": "'run-' || (new * 7919 % 1000003)",
                "idempotency_key": "lower(hex(randomblob(16)))",
                "submitted_at": "stop - ran_s",
                "ended_at": "stop",
                "progress": "json_set(progress, '$.result.started_at', stop - ran_s,"
                " '$.result.ended_at', stop)",
            },
            "launch": {"job": "new"},
            "task": {"job": "new"},
            "attempt": {"job": "new", "started_at": "stop - ran_s", "ended_at": "stop"},
        }
        for table, changed in changes.items():
            columns = [row["name"] for row in execute(f"PRAGMA table_info({table})")]
            values = ", ".join(changed.get(name, name) for name in columns)
            execute(f"INSERT INTO {table} SELECT {values} FROM copy CROSS JOIN {table} ON {columns[0]} = old")
        execute(f"UPDATE shared_text SET uses = uses * {count // SAMPLE}")
        execute("DELETE FROM usage")
        execute(
            "INSERT INTO usage SELECT CAST(stop / 3600 AS INTEGER) AS hour, owner, '', 'all.q', count(*),"
            " sum(ran_s * json_extract(request, '$.gpus')), sum(ran_s) FROM copy CROSS JOIN job ON id = old"
            " GROUP BY hour, owner"
        )
        store.database.raise_counter("job", count)
        store.database.raise_counter("longest_attempt_s", 86400)
        store.usage.sum_days(now)


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def start(yard):
    assert yard.client.request("GET", "/v1/server")["pid"]


def shows(word, command):
    def run(yard):
        assert word in yard.out(command)

    return run


def months_usage(yard):
    until = time.time() - 2 * DAY_S
    answer = yard.client.request("GET", f"/v1/usage?since={until - 30 * DAY_S}&until={until}")
    assert len(answer["usage"]) >= USERS


def submit_many(yard):
    jobs = [{"name": f"sweep-{os.urandom(4).hex()}"} for _ in range(1000)]
    answer = yard.client.submit(
        {"defaults": {"command": ["true"], "hold": True}, "jobs": jobs}, path="/v1/jobs/bulk"
    )
    assert len(answer["ids"]) == len(jobs)


def main():
    job = JOBS - 7
    measures = {
        "qsub": shows("has been submitted", "qsub -h -N waits -b y true"),
        "qstat": shows("waits", "qstat"),
        "qacct -j ID": shows("exit_status", f"qacct -j {job}"),
        "qacct -j NAME": shows(f"{job}", f"qacct -j run-{job * 7919 % 1000003}"),
        "A month's usage": months_usage,
        "Submitting 1,000 jobs": submit_many,
    }
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        box, yards = a100_box(Path(folder, "box")), []
        for times in (1, 10):
            yards.append(stack.enter_context(closing(Yard(Path(folder, f"{times}"), box))))
            fill(yards[-1].home.database, JOBS * times, USUAL_DAYS * times)
        size = yards[-1].home.database.stat().st_size / JOBS / 10

        def restart(yard):
            yard("stop")
            return seconds(start, yard)

        # The two take turns, so that the machine's load affects both alike.
        rounds = {"Start-up": [[*map(restart, yards)] for _ in range(ROUNDS)]}
        for title, work in measures.items():
            rounds[title] = [[seconds(work, yard) for yard in yards] for _ in range(ROUNDS)]
    results = []
    for title, times in rounds.items():
        usual, large = map(statistics.median, zip(*times, strict=True))
        figures = (
            f"{usual * 1000:.0f} ms with {JOBS:,} ended jobs, and {large * 1000:.0f} ms with {JOBS * 10:,}"
        )
        results.append(Result(f"{title}, with ten times the history", large / usual, 1.5, False, figures))
    results.append(
        Result("KB for each ended job", size / 1000, 2, False, "jobs of 1 to 4 GPUs, with a script")
    )
    report("history", results)


if __name__ == "__main__":
    main()
