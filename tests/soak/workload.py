"""The jobs of a soak, and what must be true of them afterwards."""

import os
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

CRASH_STATUS = 42
SCRIPT = Path(__file__).with_name("job.sh").read_text()


def prepare_folder(shared, cards):
    source = Path(__file__).with_name("flock.c")
    subprocess.run(["gcc", "-static", "-o", shared / "flock", source], check=True)
    for name in ("runs", "cards", "crashes"):
        (shared / name).mkdir()
    for name in ("violations", "started", "finished"):
        (shared / name).touch()
    for card in cards:
        os.mkfifo(shared / "crashes" / card)


class Workload:
    def __init__(self, site, dice):
        self._site, self._dice, self._client = site, dice, site.yard.client
        self.submitted = {}
        """Whether each job that the server has acknowledged is rerunnable."""
        prepare_folder(site.shared, [f"{host.name}.{card}" for host in site.hosts for card in host.cards])

    def active(self):
        return self._client.request("GET", "/v1/jobs")["jobs"]

    def top_up(self):
        site, dice = self._site, self._dice
        for _ in range(site.jobs_at_once - len(self.active())):
            command = [site.shell, "-c", SCRIPT, "job.sh", str(dice.randint(*site.job_seconds))]
            job = {"command": command, "cwd": str(site.shared), "rerun": dice.random() < 0.8}
            self.submitted[self._client.submit(job | dice.choice(site.requests))["id"]] = job["rerun"]

    def is_busy(self, host, index):
        return self._tell(host, index, b"")

    def crash(self, host, index):
        self._tell(host, index, b"\n")

    def _tell(self, host, index, text):
        """Return whether a task on this card listens."""
        pipe = self._site.shared / "crashes" / f"{host.name}.{host.cards[index]}"
        with suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as file:
            file.write(text)
            return True
        return False

    def _lines(self, name):
        return (self._site.shared / name).read_text().splitlines()

    def review(self):
        """Return what has gone wrong, and how many runs have ended in each way."""
        problems, endings = self._lines("violations"), Counter()
        started, finished = Counter(self._lines("started")), set(self._lines("finished"))
        jobs = {job["id"]: job for job in self._site.yard.jobs()}
        problems += [f"job {job} has vanished" for job in self.submitted.keys() - jobs.keys()]
        last_runs = {}
        for run in self._client.pages("/v1/accounting", "records"):
            endings[_ending(run)] += 1
            last_runs[run["job"], run["task"]] = run
        for job in jobs.values():
            runs = [run for (number, _), run in last_runs.items() if number == job["id"]]
            if not job["ended_at"] or len(runs) != sum(job["tasks"].values()):
                problems.append(f"job {job['id']} has not run to its end: {job['state']}, {job['reason']}")
        for (job, number), run in last_runs.items():
            task, ending, is_rerunnable = f"{job}.{number}", _ending(run), self.submitted[job]
            if ending == "succeeded" and task not in finished:
                problems.append(f"task {task} counts as done, and never finished")
            if ending not in ("succeeded", "crashed", *(() if is_rerunnable else ("hardware", "lost"))):
                problems.append(f"task {task} is lost: {ending}, {run['reason']}")
            if started[task] > (run["attempt"] if is_rerunnable else 1):
                problems.append(f"task {task} was started {started[task]} times")
        return problems, endings


def _ending(run):
    """`crashed` is a failure whose fault reached the server too late, as when the node's agent was down."""
    status = run["exit_status"]
    return run["cause"] or {0: "succeeded", CRASH_STATUS: "crashed"}.get(status, f"status {status}")
