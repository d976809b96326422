"""The runner that starts tasks in pods on a Kubernetes cluster."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from gpuyard.batch.config.users import User, owner_of
from gpuyard.batch.runner import Capabilities, NotReadyError, OutputLocations, PreparedStart, RunnerListener
from gpuyard.batch.state.attempt import Attempt, Signal
from gpuyard.batch.state.job import Job
from gpuyard.batch.storage.file_copies import FileCopies
from gpuyard.common.background import start_background
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.retry import pauses
from gpuyard.jobs.folders import archive_path
from gpuyard.jobs.home import Home
from gpuyard.jobs.types import AttemptId, ExitResult, LaunchSpec, RunSettings, SignalTarget
from gpuyard.kube.gpu_checks import CHECK_SUFFIX
from gpuyard.runners.kubernetes.attempt import PodAttempt, UnrecordedTaskError
from gpuyard.runners.kubernetes.commands.calls import CommandCalls
from gpuyard.runners.kubernetes.commands.table import CommandTable
from gpuyard.runners.kubernetes.connection import ClusterConnection
from gpuyard.runners.kubernetes.folders.admission import check_folder
from gpuyard.runners.kubernetes.hooks import run_hook
from gpuyard.runners.kubernetes.lease import Term
from gpuyard.runners.kubernetes.nodes.source import ClusterNodes
from gpuyard.runners.kubernetes.pods.builder import PodBuilder
from gpuyard.runners.kubernetes.pods.manager import Pod, PodManager
from gpuyard.runners.kubernetes.pods.refusals import Refusals
from gpuyard.runners.kubernetes.pods.startup import ObstacleError, RequeueError, UnstartableError
from gpuyard.runners.kubernetes.pods.unrecorded import IsRecorded, UnrecordedPods
from gpuyard.runners.kubernetes.worker.scripts import can_write
from gpuyard.runners.task import locate_output
from gpuyard.scheduler.cluster import Allocation
from gpuyard.scheduler.nodes import GLOBAL, Grant, Node
from gpuyard.scheduler.schedule import IdleWorkers

log = logging.getLogger(__name__)

# For this long after a pod could not start, the array's other tasks fail too, without trying a pod.
_START_FAILURE_S = 30
_INPUT_PAUSE_S = 0.2


@dataclass
class _IdlePods:
    """The pods of an attempt that has ended. They are kept until its end is on disk."""

    attempt: Attempt
    pods: Sequence[Pod]
    is_reusable: bool = False
    is_reserved: bool = False


class PodRunner(CommandCalls):
    capabilities = Capabilities("kubernetes", spans_nodes=True, fault_wait_s=3.5)

    def __init__(
        self,
        home: Home,
        nodes: ClusterNodes,
        is_recorded: IsRecorded,
        may_wait: bool,
        copies: FileCopies | None = None,
        term: Term | None = None,
    ) -> None:
        """With `may_wait` the runner opens even if the cluster can't be used, and keeps trying it."""
        self.node_source, self._cache, self._home = nodes, nodes.cache, home
        self.manager, self._copies = (
            PodManager(self._cache, term.number if term else 0),
            copies or FileCopies(),
        )
        self._connection, self._may_wait = ClusterConnection(self._cache, home.path, term), may_wait
        self._is_recorded = is_recorded
        self._unrecorded = UnrecordedPods(self.manager, is_recorded, home.path / "unrecorded")
        self._refusals = Refusals()
        self._postponed: list[Callable[[], None]] = []
        """The calls of `recover` and `signal` that came before the cluster could be read."""
        self._has_held_back = False
        self._cache.on_node = self._node_changed
        self._builder = PodBuilder(self.manager, home.is_shared)
        self._running: dict[AttemptId, PodAttempt] = {}
        self._followers: dict[AttemptId, asyncio.Task[None]] = {}
        self._idle: dict[AttemptId, _IdlePods] = {}
        self._start_failures: dict[int, tuple[float, str]] = {}
        home.spool.mkdir(exist_ok=True)

    @asynccontextmanager
    async def open(self, listener: RunnerListener) -> AsyncIterator[None]:
        self._listener = listener
        try:
            await self._connection.open(self._may_wait)
            self.node_source.pools.update()
            yield
        finally:
            for follower in self._followers.values():
                follower.cancel()
            self._unrecorded.close()
            await self.manager.close()
            await self._connection.close()

    async def follow_cluster(self) -> None:
        """Watch the cluster, and see to the pods that no attempt has. Call it after all of `recover`."""
        if not self._cache.is_loaded:
            await self._connection.wait_until_open()
            self.node_source.pools.update()
            for node in self.node_source.nodes():
                self._listener.node_changed(node)
            while self._postponed:
                self._postponed.pop(0)()
        in_use = {pod for each in self._running.values() for pod in each.pods}
        in_use |= {pod for each in self._idle.values() for pod in each.pods}
        self.manager.on_found = self._unrecorded.add
        for pod in [each for each in self.manager.pods.values() if each not in in_use and not each.removal]:
            self._unrecorded.add(pod)
        await asyncio.gather(self._cache.follow(), self.manager.sweep(), self._connection.keep(self._resume))

    def _resume(self) -> None:
        """Have the scheduler decide again, if `prepare` has turned tasks away."""
        if self._has_held_back and (nodes := self.node_source.nodes()):
            self._has_held_back = False
            self._listener.node_changed(nodes[0])

    def _node_changed(self, name: str, node: Node | None) -> None:
        # Until all is read, a node's GPUs may look free when they are not.
        if not self._cache.is_loaded:
            return
        if node:
            self._listener.node_changed(node)
        elif name != GLOBAL:
            self._listener.node_removed(name)
        for pod in self.manager.on_node(name):
            pod.changed()

    def problem(self) -> str | None:
        return self._connection.problem

    def validate(self, settings: RunSettings) -> None:
        self._builder.validate(settings)

    def validate_launch(self, settings: RunSettings, launch: Json) -> list[str]:
        return self._builder.validate_launch(launch)

    def check_folder(self, user: User, launch: Json) -> list[str]:
        warnings = check_folder(self._home, self._cache.config.kubernetes, user, launch)
        if key := launch.get("folder_key"):
            self._copies.touch(archive_path(self._home, user.uid, key))
        return warnings

    def _reusable(self) -> list[_IdlePods]:
        return [
            idle
            for idle in self._idle.values()
            if idle.is_reusable
            and not idle.is_reserved
            and not (idle.attempt.gpus and idle.pods[0].may_have_bad_gpu)
        ]

    def idle_workers(self) -> IdleWorkers:
        places: dict[int, list[tuple[Grant, ...]]] = {}
        for idle in self._reusable():
            places.setdefault(idle.attempt.job.id, []).append(idle.attempt.allocation.grants)
        return places

    def prepare(self, start: Allocation) -> PreparedStart | None:
        if self.problem():
            self._has_held_back = True
            return None
        gpus = [
            {
                "id": offer.card.id,
                "model": offer.card.model,
                "uuid": offer.uuid,
                "node": grant.node,
                "address": offer.address,
            }
            for grant in start.grants
            for offer in (self._cache.hosts[grant.node].offers[card] for card in grant.cards)
        ]
        for idle in self._reusable():
            last = idle.attempt.allocation
            is_same_place = last.task.job == start.task.job and last.grants == start.grants
            if is_same_place and last.scheduling_class == start.scheduling_class:
                idle.is_reserved = True
                return PreparedStart(idle.attempt.runner_handle, idle.attempt.gpus, may_have_run=True)
        is_checked = (
            self._cache.config.kubernetes.gangs.check_gpus and len({each["node"] for each in gpus}) > 1
        )
        suffix = CHECK_SUFFIX if is_checked else ""
        return PreparedStart(f"gpuyard-{start.task.job}-{os.urandom(5).hex()}{suffix}", gpus)

    def start(self, attempt: Attempt, launch: LaunchSpec) -> None:
        handle = attempt.runner_handle
        reused = next((key for key, idle in self._idle.items() if idle.attempt.runner_handle == handle), None)
        if not reused and (obstacle := self._refusals.obstacle(attempt)):
            self._listener.attempt_not_started(attempt, obstacle)
            return
        pods = (
            self._idle.pop(reused).pods if reused else [self.manager.add(*each) for each in _pods_of(attempt)]
        )
        try:
            until, why = self._start_failures.get(attempt.job.id, (0, ""))
            if until > time.monotonic():
                raise RefusedError(why)
            user = owner_of(attempt.job, self._cache.config)
            running = PodAttempt(
                attempt, launch, user, pods, self.manager, self._listener, self._home, self._copies
            )
            has_own_folder = running.folder.has_own_volume
            manifests = (
                [] if reused else self._builder.manifests(attempt, launch, running.task, pods, has_own_folder)
            )
        except Exception:
            for pod in pods:
                self.manager.remove(pod)
            raise
        self._follow(running, manifests)

    def recover(self, attempt: Attempt, launch: Callable[[], LaunchSpec]) -> None:
        if not self._cache.is_loaded:
            self._postponed.append(partial(self.recover, attempt, launch))
            self._listener.attempt_progress(attempt, self.problem())
            return
        self._listener.attempt_progress(attempt, None)
        found = [self.manager.pods.get(name) for name, _ in _pods_of(attempt)]
        # A pod that is still starting may lack its Secret, which only a new start can make.
        if not (attempt.may_have_run or all(pod and pod.status.is_running for pod in found)):
            self._listener.attempt_not_started(attempt)
            return
        pods = [self.manager.adopt(*each) for each in _pods_of(attempt)]
        try:
            user = owner_of(attempt.job, self._cache.config)
        except GpuyardError:
            # The owner's account was removed while the task ran.
            user = User(attempt.job.owner, -1, -1, "/", "/bin/sh")
        running = PodAttempt(
            attempt, launch(), user, pods, self.manager, self._listener, self._home, self._copies
        )
        if attempt.may_have_run:
            running.resume(partial(self._is_recorded, attempt.job.id))
        self._follow(running, [])

    def _follow(self, running: PodAttempt, manifests: Sequence[Json]) -> None:
        attempt = running.attempt
        for grant in attempt.host_grants:
            self._cache.add_grant(grant)
        self._running[attempt.id] = running
        self._followers[attempt.id] = start_background(self._run(running, manifests))

    async def _run(self, running: PodAttempt, manifests: Sequence[Json]) -> None:
        """Run an attempt to its end, and report that."""
        attempt, pods, result, obstacle = running.attempt, running.pods, None, None
        try:
            result = await running.run(manifests)
        except RequeueError:
            pass
        except ObstacleError as error:
            self._refusals.add(attempt, obstacle := str(error))
        except UnstartableError as error:
            now = time.monotonic()
            self._start_failures = {job: each for job, each in self._start_failures.items() if each[0] > now}
            self._start_failures[attempt.job.id] = now + _START_FAILURE_S, str(error)
            result = ExitResult(None, reason=f"it could not be started: {error}", cause="unstarted")
        except UnrecordedTaskError:
            pods, result = [], ExitResult(None, reason="it ended after the backup was made", cause="lost")
        except Exception as error:
            log.exception("job %s", attempt.label)
            if running.may_have_begun:
                result = ExitResult(None, reason=f"the server failed while it ran: {error}", cause="error")
            obstacle = f"the server failed: {error}"
        if running.has_passed_prolog or running.may_have_begun:
            await self._run_epilog(attempt, result)
        del self._running[attempt.id], self._followers[attempt.id]
        for grant in attempt.host_grants:
            self._cache.remove_grant(grant)
        for pod in () if pods else running.pods:
            self._unrecorded.add(pod)
        if result:
            self._idle[attempt.id] = _IdlePods(attempt, pods, running.is_pod_reusable)
            self._listener.attempt_exited(attempt, result, running.ended_at or time.time())
        else:
            for pod in pods:
                self.manager.remove(pod)
            self._listener.attempt_not_started(attempt, obstacle)

    async def _run_epilog(self, attempt: Attempt, result: ExitResult | None) -> None:
        status = result and result.exit_status
        variables = {"GPUYARD_EXIT_STATUS": "" if status is None else str(status)}
        for pause_s in pauses():
            try:
                await run_hook("epilog", attempt, self._cache.config, self._listener, variables)
                return
            except OSError as error:
                self._listener.attempt_progress(attempt, f"its epilog can't be started: {error.strerror}")
            await asyncio.sleep(pause_s)

    def signal(self, attempt: Attempt, name: Signal) -> None:
        self._tell(attempt, lambda running: running.signal(attempt, name))

    def send_signal(self, attempt: Attempt, name: str, target: SignalTarget) -> None:
        self._tell(attempt, lambda running: running.send_signal(name, target))

    def update_limits(self, attempt: Attempt) -> None:
        self._tell(attempt, lambda running: running.update_limits(attempt))

    def _tell(self, attempt: Attempt, call: Callable[[PodAttempt], None]) -> None:
        if not self._cache.is_loaded:
            self._postponed.append(partial(self._tell, attempt, call))
        elif running := self._running.get(attempt.id):
            call(running)

    def check_reachable(self, attempt: Attempt) -> None:
        pass

    def release(self, ended: Sequence[Attempt]) -> None:
        for attempt in ended:
            if idle := self._idle.pop(attempt.id, None):
                for pod in idle.pods:
                    self.manager.remove(pod)
        for idle in self._idle.values():
            idle.is_reserved = False

    def locate_output(self, job: Job, task: int, launch: LaunchSpec, host: str) -> OutputLocations:
        config = self._cache.config
        settings = config.kubernetes.for_folder(launch.cwd, launch.folder_key)
        return locate_output(job, task, launch, host, config, partial(can_write, settings=settings))

    async def write_input(self, attempt: Attempt, offset: int, data: bytes, is_last: bool) -> int | None:
        if (running := self._running.get(attempt.id)) and running.input:
            return await running.input.write(offset, data, is_last)
        await asyncio.sleep(_INPUT_PAUSE_S)
        return None

    def feed(self, attempt: Attempt, typed: bytes, size: tuple[int, int] | None) -> None:
        if running := self._running.get(attempt.id):
            if not running.terminal:
                raise RefusedError(f"job {attempt.job.id} has no terminal")
            running.terminal.feed(typed, size)

    def _commands(self, attempt: Attempt) -> CommandTable:
        if not ((running := self._running.get(attempt.id)) and running.has_begun):
            raise NotReadyError(attempt.note or "the job's pod is not ready")
        return running.commands


def _pods_of(attempt: Attempt) -> list[tuple[str, str]]:
    """The name and the node of each of the attempt's pods."""
    return [(f"{attempt.runner_handle}-{rank}", grant.node) for rank, grant in enumerate(attempt.host_grants)]
