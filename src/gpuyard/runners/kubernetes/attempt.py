"""One attempt in its pods: it gives the task to the worker, passes on signals, and fetches the result."""

import asyncio
import math
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuyard.batch.config.users import User
from gpuyard.batch.runner import INPUT_CUT_OFF, RunnerListener
from gpuyard.batch.state.attempt import Attempt, Signal
from gpuyard.batch.state.hardware import may_be_hardware
from gpuyard.batch.storage.file_copies import FileCopies
from gpuyard.common.json_types import Json
from gpuyard.common.retry import pauses
from gpuyard.hardware.pci import parse_address
from gpuyard.jobs.commands import CommandSpec
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool
from gpuyard.jobs.types import ExitResult, LaunchSpec, SignalTarget
from gpuyard.kube.client import KubeError
from gpuyard.kube.names import ADDRESSES_VARIABLE
from gpuyard.runners.kubernetes.client.link import ClientLink
from gpuyard.runners.kubernetes.collector import Collector
from gpuyard.runners.kubernetes.commands.table import CommandTable
from gpuyard.runners.kubernetes.folders.travel import TravellingFolder
from gpuyard.runners.kubernetes.hooks import run_hook
from gpuyard.runners.kubernetes.pods.gpu_checks import await_gpu_checks
from gpuyard.runners.kubernetes.pods.manager import Pod, PodManager
from gpuyard.runners.kubernetes.pods.startup import GangStartup, RequeueError, Wakeup
from gpuyard.runners.kubernetes.worker.deadlines import Deadlines
from gpuyard.runners.kubernetes.worker.kit import SCRATCH
from gpuyard.runners.kubernetes.worker.output import KeptOutput
from gpuyard.runners.kubernetes.worker.remote_commands import RemoteCommands
from gpuyard.runners.kubernetes.worker.results import WorkerReport, WorkerResult, exit_result, out_of_memory
from gpuyard.runners.kubernetes.worker.scripts import TaskScript
from gpuyard.runners.kubernetes.worker.standard_input import StandardInput
from gpuyard.runners.kubernetes.worker.terminal import TASK_FILE, Terminal
from gpuyard.runners.task import time_limits

_QUICKEST_S, _SLOWEST_S, _HEARTBEAT_S, _RETRY_S = 0.05, 1.0, 20.0, 0.5
# With many pods, each is polled less often.
_MOST_POLLS_PER_S = 100
# After an outage, a node's agent may take this long to report a GPU that has failed meanwhile.
_AGENT_RETRY_S = 10
_ASK_ADDRESSES = f'printf " %s" "${ADDRESSES_VARIABLE}"'


class UnrecordedTaskError(Exception):
    """The pod has gone on to a task that the database has no record of, as after a restore."""


def _with_addresses(attempt: Attempt, answers: Mapping[str | None, bytes]) -> list[Json]:
    """The attempt's GPUs, with the addresses of those that the kubelet has picked on each node."""
    picked = {
        node: iter(text.decode(errors="replace").rpartition(" ")[2].split(","))
        for node, text in answers.items()
    }
    return [
        gpu | {"address": gpu.get("address") or parse_address(next(picked[gpu["node"]], ""))}
        for gpu in attempt.gpus
    ]


class PodAttempt:
    def __init__(
        self,
        attempt: Attempt,
        launch: LaunchSpec,
        user: User,
        pods: Sequence[Pod],
        manager: PodManager,
        listener: RunnerListener,
        home: Home,
        copies: FileCopies,
    ) -> None:
        self.attempt, self.pods, self._master = attempt, pods, pods[0]
        self._manager, self._listener = manager, listener
        self._spool = Spool(home.spool, attempt.job.id, attempt.number, attempt.task)
        self._script = TaskScript(attempt, launch, user, manager.cache.config, self._master.host.arch)
        self.task = self._script.task
        self.terminal = Terminal(self._spool) if launch.terminal else None
        self.input = StandardInput(self._master, attempt.nonce, "input") if launch.stdin_stream else None
        self._output = KeptOutput(self._spool, self._master, manager.cache.config.max_output_mib)
        self.is_pod_reusable = False
        self.ended_at: float | None = None
        """When the task ended, if that was before the server heard of it."""
        self._kept = [] if launch.terminal else self.task.outputs["kept"]
        self._wakeup, self._report_progress = Wakeup(), partial(listener.attempt_progress, attempt)
        self._startup = GangStartup(attempt, pods, manager, self._wakeup, self._report_progress)
        self._deadlines = Deadlines(attempt, self.task.deadlines)
        self._calls = RemoteCommands(attempt, pods, self._member_failed)
        self.commands = CommandTable(pods, attempt.nonce, self._deadlines, self._command_script)
        self.folder = TravellingFolder(attempt, launch, self._script, home, manager.cache.config, copies)
        self._collector = Collector(pods, self._kept, self._output, self.folder)
        self._links = [ClientLink(pod, attempt.credential, home) for pod in pods]
        self.has_passed_prolog = False
        self._is_dispatch_stored = attempt.may_have_run
        self._is_cancelled = self._will_requeue = False
        self._unreachable_at = -math.inf
        self._is_recorded: Callable[[str], bool] | None = None
        self._has_task: bool | None = False
        """Whether the worker has the task. It is None while only the worker can tell."""
        for pod in pods:
            pod.on_change = self._wakeup.set

    @property
    def may_have_begun(self) -> bool:
        return self._has_task is not False

    def resume(self, is_recorded: Callable[[str], bool]) -> None:
        """Note that an earlier server may have given the task. `is_recorded` knows the job's nonces."""
        self._has_task, self._is_recorded = None, is_recorded

    def signal(self, attempt: Attempt, name: Signal) -> None:
        if name in ("STOP", "CONT"):
            self._deadlines.send(name)
        else:
            self._is_cancelled, self._will_requeue = attempt.is_cancelled, not attempt.is_cancelled
            self._startup.is_stopped = True
            self._deadlines.stop(name, "cancelled")
        self._wakeup.set()

    def send_signal(self, name: str, target: SignalTarget) -> None:
        if self.may_have_begun:
            self._deadlines.send(name, target)
            self._wakeup.set()

    def update_limits(self, attempt: Attempt) -> None:
        self._deadlines.update(time_limits(attempt, self._manager.cache.config))
        self._wakeup.set()

    @property
    def has_begun(self) -> bool:
        return bool(self._has_task)

    def _command_script(self, name: str, spec: CommandSpec, rank: int) -> str:
        offers, cards = self.pods[rank].host.offers, self.attempt.host_grants[rank].cards
        vendor = next((offers[card].card.vendor for card in cards if card in offers), None)
        return self._script.command_text(name, spec, rank, self._master.status.address, vendor)

    def _member_failed(self, why: str) -> None:
        if not self._deadlines.cause:
            self._deadlines.stop("TERM", "member", why)

    async def run(self, manifests: Sequence[Json]) -> ExitResult:
        """`manifests` is empty if the pods exist."""
        try:
            if not self.may_have_begun:
                await self._startup.start(manifests)
            if self.may_have_begun and self.terminal:
                why = "its terminal closed when the server stopped"
                result = await self._remove_pods(ExitResult(None, reason=why, cause="lost"))
            else:
                result = await self._poll_until_ended()
        finally:
            if self.terminal and self.terminal.session:
                self.terminal.session.close()
            self.commands.close_all()
            for link in self._links:
                link.close()
        if self.task.outputs["kept"]:
            with suppress(OSError):
                self._spool.mark_started()
                self.folder.save()
        await self.folder.copy_for_standby(self._report_progress)
        return replace(result, was_warned=self._deadlines.was_warned)

    async def _poll_until_ended(self) -> ExitResult:
        pause_s, retries = _QUICKEST_S, pauses(_RETRY_S)
        while True:
            self._deadlines.check()
            if result := self._check_pods():
                return await self._remove_pods(result)
            try:
                worker_result, was_active = await self._poll()
            except KubeError as error:
                self._report_unreachable(str(error))
                self._unreachable_at = time.monotonic()
                # The failure itself sets the wake-up, so that is waited for only after a pause.
                await asyncio.sleep(_RETRY_S)
                self._wakeup.clear()
                await self._wakeup.wait_at_most(next(retries) - _RETRY_S)
                continue
            self._report_progress(self._collector.obstacle)
            retries = pauses(_RETRY_S)
            if worker_result:
                return await self._finish(worker_result)
            slowest_s = max(_SLOWEST_S, len(self._manager.pods) / _MOST_POLLS_PER_S)
            pause_s = slowest_s * _QUICKEST_S if was_active else min(2 * pause_s, slowest_s)
            wait_s = pause_s if self._kept or self._calls or self._result() else _HEARTBEAT_S
            await self._wakeup.wait_at_most(
                wait_s if self.ended_at else min(wait_s, self._deadlines.next_in_s)
            )

    def _report_unreachable(self, why: str) -> None:
        note = f"its pod can't be reached: {why}"
        if node := next((pod.node for pod in self.pods if pod.is_unreachable), None):
            note = f"node {node} is unreachable; the task counts as running until that node is back or fenced"
        self._report_progress(note)

    def _check_pods(self) -> ExitResult | None:
        """Stop the task if one of its pods is going. Returns a result if the worker can't give one."""
        if self._has_task is False:
            self._startup.check()
        master, deadlines = self._master, self._deadlines
        for pod in self.pods:
            if deadlines.cause or not (pod.status.eviction or pod.has_stopped):
                continue
            where = f" (on {pod.node})" if len(self.pods) > 1 else ""
            if pod.status.is_out_of_memory and not pod.status.eviction:
                deadlines.stop("TERM", "memory", out_of_memory(pod.status.memory_limit_mib) + where)
            elif pod.is_fenced:
                deadlines.stop("TERM", "lost", f"its node {pod.node} was lost")
            else:
                deadlines.stop("TERM", "lost", (pod.status.eviction or "its pod has gone") + where)
        if self.terminal and self.terminal.is_abandoned and not deadlines.cause:
            deadlines.stop("HUP", "cancelled", "its terminal was closed")
        if not deadlines.cause or self._result():
            return None
        is_cancelled_unreachable = master.is_unreachable and deadlines.cause[0] == "cancelled"
        if master.has_stopped or deadlines.is_stop_ignored or is_cancelled_unreachable:
            return exit_result(None, *deadlines.cause)
        return None

    def _result(self) -> WorkerResult | None:
        if not self.terminal:
            master = self._master
            return WorkerResult.parse(master.last_result, self.attempt.nonce, master.status.memory_limit_mib)
        if not (session := self.terminal.session) or not session.ended.done():
            return None
        own_cause = ("lost", session.end_reason) if session.exit_status is None else ("-", "")
        cause, why = self._deadlines.cause or own_cause
        return WorkerResult(exit_result(session.exit_status, cause, why or None))

    async def _poll(self) -> tuple[WorkerResult | None, bool]:
        """Do one exchange with the worker. Returns the result if there is one, and whether anything moved."""
        if self._has_task is False:
            await self._give_task()
            if not (self._result() or self._deadlines.unsent):
                return None, True
        if not self._result() or (self._has_task is None and not self._master.has_stopped):
            await self._exchange()
        if result := self._result():
            if await self._members_are_ending():
                return None, True
            self.ended_at = self.ended_at or time.time()
            return await self._collector.collect(result, self._is_cancelled), False
        has_fetched = bool(self._has_task) and await self._output.fetch(self._kept)
        if not self._deadlines.cause:
            if self._output.failure:
                self._deadlines.stop("KILL", "output", self._output.failure)
            elif self.input and await self.input.is_cut_off():
                self._deadlines.stop("KILL", "input", INPUT_CUT_OFF)
        return None, (len(self.pods) > 1 and await self._calls.relay()) or has_fetched

    async def _give_task(self) -> None:
        script = self._script.text(self._master.status.address)
        files = self._script.files({pod.node or "": pod.status.address for pod in self.pods})
        if self.terminal:
            files[TASK_FILE] = script
        await self._prepare()
        writes = [f"printf %s {shlex.quote(text)} > {path}" for path, text in files.items()]
        writes += self.folder.watch()
        if len(self.pods) > 1 or self.terminal or not self._is_dispatch_stored:
            # The task begins only after every pod has answered.
            answers = {pod.node: await pod.ask("\n".join([*writes, _ASK_ADDRESSES])) for pod in self.pods}
            self._startup.check()
            await self._listener.attempt_dispatching(self.attempt, _with_addresses(self.attempt, answers))
            self._is_dispatch_stored, writes = True, []
            if self._startup.is_stopped:
                raise RequeueError
        if self.terminal:
            self.terminal.open(self._master, self._wakeup.set)
        else:
            self._has_task = None
            await self._master.ask("\n".join([*writes, f"give {self.attempt.nonce} {shlex.quote(script)}"]))
        self._has_task = True
        self._deadlines.start(0)

    async def _prepare(self) -> None:
        for pod in self.pods:
            await self.folder.fill(pod)
        if not self.has_passed_prolog:
            if not self._is_dispatch_stored:
                await await_gpu_checks(self.attempt, self.pods, self._startup, self._report_progress)
            if not await run_hook("prolog", self.attempt, self._manager.cache.config, self._listener):
                raise RequeueError
            self.has_passed_prolog = True
        self._startup.check()

    async def _members_are_ending(self) -> bool:
        """Whether the other pods of a task that was told to end are still using their grace period."""
        others = [pod for pod in self.pods[1:] if not (pod.has_stopped or pod.is_unreachable)]
        if not (others and self._deadlines.is_in_grace):
            return False
        return any([await pod.ask("if is_busy; then echo busy; fi") for pod in others])

    async def _exchange(self) -> None:
        """Send the signals that are due, and read the master's report."""
        master, nonce, signals = self._master, self.attempt.nonce, self._deadlines.unsent.copy()
        report = WorkerReport.parse(await master.ask("\n".join([*signals, "report"])))
        del self._deadlines.unsent[: len(signals)]
        if signals:
            text = "\n".join(signals)
            others = (pod for pod in self.pods[1:] if not pod.has_stopped)
            await asyncio.gather(*(pod.ask(text) for pod in others), return_exceptions=True)
        if self.terminal:
            return
        if not report or report.nonce != nonce:
            if self._has_task:
                why = f"the files in {SCRATCH} were changed, or its node's disk is full"
                self._deadlines.stop("KILL", "error", why)
            elif report and report.has_task and self._is_recorded and not self._is_recorded(report.nonce):
                raise UnrecordedTaskError
            else:
                self._has_task = False
                self._wakeup.set()
            return
        if self._has_task is None:
            self._has_task = True
            self._deadlines.start(report.now - report.began)
            # The connection may have broken before the last `give` woke the worker.
            await master.ask(f"give {nonce} ''")
        if report.result:
            master.last_result = report.result
            if result := self._result():
                self.ended_at = time.time() - max(0, report.now - result.ended)

    async def _finish(self, worker_result: WorkerResult) -> ExitResult:
        result, is_gang = worker_result.exit, len(self.pods) > 1
        if (result.cause == "lost" and not result.cancelled) or (is_gang and self._will_requeue):
            return await self._remove_pods(result)
        was_disturbed = self._deadlines.cause or self._master.status.eviction or not worker_result.is_clean
        self.is_pod_reusable = self.attempt.job.spec.is_array and not is_gang and not was_disturbed
        if may_be_hardware(self.attempt, result):
            await asyncio.sleep(max(0, self._unreachable_at + _AGENT_RETRY_S - time.monotonic()))
        return result

    async def _remove_pods(self, result: ExitResult) -> ExitResult:
        """Remove the pods. If the task may run again, wait until nothing of this attempt can be running."""
        removals = [self._manager.remove(pod) for pod in self.pods if pod.name in self._manager.pods]
        while not self._is_cancelled and not all(pod.has_stopped for pod in self.pods):
            self._report_unreachable("it is being removed")
            await asyncio.wait(removals, timeout=_RETRY_S)
            if all(each.done() for each in removals):
                break
        self.ended_at = None
        return replace(result, cancelled=result.cancelled or self._is_cancelled)
