"""Running a kernel on the GPUs that are to take over, as a job, so that it meets what users' jobs will."""

import base64
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.health.kernel_test import judge, probe_source, read_outcomes
from gpuyard.platforms.errors import ServiceError
from gpuyard.platforms.interface import Node
from gpuyard.platforms.pools import gpu_kind
from gpuyard.platforms.workloads import Queue, Workloads
from gpuyard.spec.schema import Pool

_TOP_PRIORITY = 1024
_RUNTIME_S = 600
# About two minutes. A node whose GPUs all stay busy for that long is running jobs well enough.
_LOOKS_AT_A_FULL_NODE = 30


class Proof:
    """Each node is tested once. Leaving the `with` block cancels the tests that have not ended."""

    def __init__(self, workloads: Workloads, report: Callable[[str], None]) -> None:
        self._workloads, self._report = workloads, report
        self._seed = secrets.token_hex(16)
        self._jobs: dict[str, tuple[int, int]] = {}
        """For each node, the job and the number of GPUs that it tests."""
        self._looks, self._settled = Counter[str](), set[str]()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for name in list(self._jobs):
            self._cancel(name)

    def awaited(self, nodes: Sequence[Node], pool: Pool) -> str | None:
        """Start or look at each node's test, and name one that is still to end. Raise if one has failed."""
        if not (queue := self._workloads.queue):
            return None
        statuses = [
            each
            for each in filter(None, map(self._workloads.status, nodes))
            if each["name"] not in self._settled and each["state"] in ("idle", "busy") and each["gpus"]
        ]
        for status in statuses:
            if status["name"] not in self._jobs:
                self._submit(queue, status, pool)
            if status["name"] in self._jobs:
                self._look(queue, status)
        waiting = (each["name"] for each in statuses if each["name"] in self._jobs)
        return next((f"a test kernel on {name}" for name in waiting), None)

    def _submit(self, queue: Queue, status: Json, pool: Pool) -> None:
        cards = [each for each in status["gpus"] if not each["problem"]]
        free = [each for each in cards if each["free"] == 1] or cards[:1]
        wish: Json = {"gpus": len(free)}
        # A process sees only one MIG instance, and the shares of a card are all the same card.
        if mig := free[0]["mig"] if free else None:
            free, wish = free[:1], {"gpus": 1, "mig": mig}
        elif pool.gke.clients:
            free, wish = free[:1], {"gpu_fraction": int(1000 / pool.gke.clients) / 1000}
        api = "cuda" if not (kind := gpu_kind(pool)) or kind.vendor == "nvidia" else "opencl"
        # CUDA takes an index in place of a UUID, and counts only the job's own GPUs.
        targets = [word for index, card in enumerate(free) for word in (api, card["id"], str(index))]
        job = wish | {
            "name": "gpuyard-proof",
            "command": ["python3", "-I", "-c", probe_source(), self._seed, *targets],
            "hosts": [status["name"]],
            "priority": _TOP_PRIORITY,
            "runtime_s": _RUNTIME_S,
        }
        try:
            self._jobs[status["name"]] = queue("POST", "/v1/jobs", job)["id"], len(free)
        except GpuyardError as error:
            self._leave_untested(status["name"], str(error))

    def _look(self, queue: Queue, status: Json) -> None:
        name, (job, count) = status["name"], self._jobs[status["name"]]
        answer = queue("GET", f"/v1/jobs/{job}/output?wait=0", None)
        if not answer["ended"]:
            is_full = status["tasks"] and sum(each["free"] == 1 for each in status["gpus"]) < count
            self._looks[name] += bool(is_full and answer["job"]["state"] == "pending")
            if self._looks[name] > _LOOKS_AT_A_FULL_NODE:
                self._cancel(name)
                self._leave_untested(name, "its GPUs are busy with jobs")
            return
        del self._jobs[name]
        output, errors = (
            base64.b64decode(answer[each]).decode(errors="replace") for each in ("stdout", "stderr")
        )
        # 127 says that the jobs' image has no Python. Any other end without an answer is the node's doing.
        if answer["job"]["state"] != "succeeded" and answer["job"].get("exit_status") != 127:
            verdicts = [("failed", f"its job did not succeed; see `gpuyard logs {job}`")]
        else:
            verdicts = [
                (verdict, detail or "")
                for verdict, detail in (
                    judge(each, self._seed) for each in read_outcomes(output or errors, count)
                )
            ]
        if failure := next((detail for verdict, detail in verdicts if verdict == "failed"), None):
            raise ServiceError(
                f"a test kernel failed on {name}: {failure}; no old machine was touched, so replace or drain "
                "that one, and apply again"
            )
        if reason := next((detail for verdict, detail in verdicts if verdict == "not run"), None):
            self._leave_untested(name, reason)
        else:
            self._settled.add(name)
            self._report(f"{name}: a test kernel gave the right result on {count} of its GPUs")

    def _leave_untested(self, name: str, reason: str) -> None:
        self._settled.add(name)
        self._report(f"note: {name} offers its GPUs, but no test kernel could run there: {reason}")

    def _cancel(self, name: str) -> None:
        job, _ = self._jobs.pop(name)
        with suppress(GpuyardError):
            if queue := self._workloads.queue:
                queue("POST", f"/v1/jobs/{job}/cancel", {"signal": "KILL"})
