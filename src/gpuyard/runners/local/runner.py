"""The runner that starts tasks as processes on this machine, each under a shepherd."""

import asyncio
import json
import os
import shutil
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpuyard.batch.config.server import Config
from gpuyard.batch.runner import Capabilities, OutputLocations, PreparedStart, RunnerListener
from gpuyard.batch.state.attempt import Attempt, Signal
from gpuyard.batch.state.hardware import may_be_hardware
from gpuyard.batch.state.job import Job
from gpuyard.common.background import start_background
from gpuyard.common.environment import HOME_VARIABLE, SNAPSHOT_VARIABLE
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.retry import pauses
from gpuyard.common.text import printable
from gpuyard.dialects.slurm.commands import link_commands
from gpuyard.jobs.commands import CommandSpec
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool, exit_result, is_nearly_full, read_status
from gpuyard.jobs.types import AttemptId, ExitResult, LaunchSpec, RunSettings, SignalTarget
from gpuyard.runners.local.cgroups import Cgroups
from gpuyard.runners.local.command_socket import CommandSocket
from gpuyard.runners.local.confinement import CONFINED_VARIABLE, Confiner, other_gpus_nodes
from gpuyard.runners.local.containers import find_podman
from gpuyard.runners.local.control_fifos import ControlFifos
from gpuyard.runners.local.cores import near_cores
from gpuyard.runners.local.foreign_use import find_foreign_use
from gpuyard.runners.local.input_fifo import write_frames
from gpuyard.runners.local.job_commands import ShepherdCommands
from gpuyard.runners.local.node import LocalNode
from gpuyard.runners.local.orphans import find_deleted_control, kill_orphans, remove_scratch
from gpuyard.runners.local.sampling import LocalSamples
from gpuyard.runners.local.shepherd_pool import Shepherd, ShepherdPool
from gpuyard.runners.local.shepherd_request import (
    aimed_signal,
    build_command,
    build_request,
    changeable_limits,
    scratch_folder,
)
from gpuyard.runners.local.spare_folders import SpareFolders
from gpuyard.runners.local.torch_ports import TorchPorts
from gpuyard.runners.task import locate_output, time_limits
from gpuyard.scheduler.cluster import Allocation
from gpuyard.scheduler.schedule import IdleWorkers

if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import CommandRequest, Confinement, ControlMessage

_FOREIGN_USE_POLL_S = 5
_DISK_IS_FULL = "the server's disk is full; free space, for example with `gpuyard clean`"


class LocalRunner(ShepherdCommands):
    capabilities = Capabilities("local", spans_nodes=False, fault_wait_s=2.5)

    def __init__(self, home: Home, config: Config, snapshot: str | None, slots: int | None) -> None:
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._root, self._cgroups = home.spool, None
        try:
            self._cgroups = Cgroups() if home.is_system and config.cgroups else None
        except OSError as error:
            raise GpuyardError(
                f"jobs can't be confined to their GPUs, because cgroups can't be made ({error}); "
                f"mount /sys/fs/cgroup for writing, or set `cgroups = false` in {home.config}"
            ) from error
        self._server_environment = {} if home.is_system else {HOME_VARIABLE: str(home.path)}
        self._server_environment |= {SNAPSHOT_VARIABLE: snapshot} if snapshot else {}
        # Every user who can reach the socket can read this folder.
        self._slurm_programs = str(home.socket.with_name("slurm"))
        self._has_linked = False
        self.node_source = self._machine = LocalNode(snapshot, slots, config, home.is_system)
        self.samples = LocalSamples(self._machine, snapshot, self._cgroups)
        self._confiner = None if home.is_system else Confiner(self._machine, self._root)
        self._controls = ControlFifos()
        self._shepherds, self._spares = ShepherdPool(), SpareFolders(self._root)
        self._ports = TorchPorts()
        self._kept_bytes: Counter[int] = Counter()
        """The output of each array's ended tasks, which counts towards its cap."""
        self._checks_gpu_use = not (home.is_system or snapshot)
        self._unconfined: dict[AttemptId, Attempt] = {}
        self._foreign_cards: dict[AttemptId, str] = {}

    @asynccontextmanager
    async def open(self, listener: RunnerListener) -> AsyncIterator[None]:
        self._listener = listener
        checking = start_background(self._end_foreign_use())
        try:
            async with self._machine.watching(listener.node_changed):
                with self._controls:
                    yield
        finally:
            checking.cancel()
            self._shepherds.close()

    def problem(self) -> str | None:
        return None

    def validate(self, settings: RunSettings) -> None:
        if settings.image:
            find_podman()

    def validate_launch(self, settings: RunSettings, launch: Json) -> list[str]:
        if launch.get("volumes") and not settings.image:
            return ["volumes (-xdv) have no effect without an image"]
        return []

    def idle_workers(self) -> IdleWorkers:
        return {}

    def prepare(self, start: Allocation) -> PreparedStart | None:
        machine, cards = self._machine, start.grants[0].cards
        if not machine.take(cards):
            return None
        if not all(map(machine.is_known_free, cards)):
            machine.look()
            return None
        gpus = (machine.units[card] for card in cards)
        described: list[Json] = [{"id": gpu.id, "model": gpu.model, "uuid": gpu.view.uuid} for gpu in gpus]
        return PreparedStart(f"{self._boot_id} {self._spares.reserve()}", described, may_have_run=True)

    def start(self, attempt: Attempt, launch: LaunchSpec) -> None:
        self._spares.delete_unneeded()
        try:
            control, shepherd = self._hand_to_shepherd(attempt, launch)
        except Exception as error:
            self._remove_cgroup(attempt)
            self._ports.free(attempt.id)
            if isinstance(error, BlockingIOError):
                raise GpuyardError("the limit on processes is reached") from error
            raise
        self._spares.hand_over(self._spare_name(attempt))
        self._watch(attempt, control, shepherd)

    def recover(self, attempt: Attempt, launch: Callable[[], LaunchSpec]) -> None:
        spool = self._spool(attempt)
        # This refuses the attempt of a newer shepherd, so the server stops before it changes anything.
        spool.read_status()
        self._report_node_failure(attempt, self._spare_status(attempt))
        if self._never_started(attempt):
            self._remove_cgroup(attempt)
            self._listener.attempt_not_started(attempt)
            return
        control = spool.open_control()
        if control is None and not spool.exit_result():
            control = find_deleted_control(spool.control)
        self._unconfined[attempt.id] = attempt
        self._watch(attempt, control, None)

    async def write_input(self, attempt: Attempt, offset: int, data: bytes, is_last: bool) -> int | None:
        return await write_frames(self._spool(attempt).input, offset, data, is_last)

    def signal(self, attempt: Attempt, name: Signal) -> None:
        self._controls.write(attempt.id, bytes([signal.Signals[f"SIG{name}"]]))

    def check_reachable(self, attempt: Attempt) -> None:
        if not self._spool(attempt).takes_messages():
            raise RefusedError(
                f"job {attempt.label} was started by an earlier gpuyard, which can only suspend or end it"
            )

    def send_signal(self, attempt: Attempt, name: str, target: SignalTarget) -> None:
        self._tell(attempt, {"signal": aimed_signal(attempt, name, target)})

    def update_limits(self, attempt: Attempt) -> None:
        self._tell(
            attempt, {"time_limits": changeable_limits(attempt, time_limits(attempt, self._machine.config))}
        )

    def release(self, ended: Sequence[Attempt]) -> None:
        self._machine.locks.keep_only(self._machine.in_our_use)
        self._spares.release(self._spool(attempt).folder for attempt in ended)
        for job in (attempt.job for attempt in ended if attempt.job.ended_at):
            del self._kept_bytes[job.id]

    def locate_output(self, job: Job, task: int, launch: LaunchSpec, host: str) -> OutputLocations:
        return locate_output(job, task, launch, host, self._machine.config, lambda _: True)

    def _tell(self, attempt: Attempt, message: "ControlMessage") -> None:
        self.check_reachable(attempt)
        self._controls.write(attempt.id, json.dumps(message).encode() + b"\n")

    def _command_socket(self, attempt: Attempt) -> CommandSocket:
        return CommandSocket(self._spool(attempt).path, partial(self._tell, attempt, {"listen": True}))

    def _command_request(
        self, attempt: Attempt, launch: LaunchSpec, name: str, spec: CommandSpec
    ) -> "CommandRequest":
        is_confined = spec.gpus is not None and any(self._confinement(attempt))
        return build_command(
            attempt, launch, name, spec, self._machine, is_confined, self._server_environment
        )

    def _confinement(self, attempt: Attempt) -> tuple[set[int], "Confinement | None"]:
        """The devices that the attempt's cgroup denies, and the plan for where there are no cgroups."""
        nodes = other_gpus_nodes(self._machine, attempt.allocation.grants[0].cards) if self._cgroups else ()
        plan = self._confiner.plan(attempt) if self._confiner else None
        return {node.stat().st_rdev for node in nodes}, plan

    def _spool(self, attempt: Attempt) -> Spool:
        return Spool(self._root, attempt.job.id, attempt.number, attempt.task)

    def _spare_name(self, attempt: Attempt) -> str:
        return attempt.runner_handle.partition(" ")[2]

    def _is_of_this_boot(self, attempt: Attempt) -> bool:
        return attempt.runner_handle.partition(" ")[0] == self._boot_id

    def _never_started(self, attempt: Attempt) -> bool:
        """Whether there is proof of that. After a power cut, a folder's old name is none."""
        return self._is_of_this_boot(attempt) and self._spares.withdraw(self._spare_name(attempt))

    def _hand_to_shepherd(self, attempt: Attempt, launch: LaunchSpec) -> tuple[int, Shepherd]:
        """Returns the control FIFO, open for writing, and the shepherd that has the task."""
        machine, cards = self._machine, attempt.allocation.grants[0].cards
        spool, spare = self._spool(attempt), f"{self._root}/{self._spare_name(attempt)}"
        denied, plan = self._confinement(attempt)
        if is_slurms := attempt.job.spec.options.kind == "slurm":
            self._link_slurm_commands()
        port = None if is_slurms else self._ports.take(attempt.id)
        is_confined, variables = bool(denied or plan), self._server_environment
        request = build_request(
            attempt, launch, machine, spool, spare, is_confined, port, variables, self._slurm_programs
        )
        if request["kept"] and is_nearly_full(self._root):
            raise GpuyardError(_DISK_IS_FULL)
        request["output_cap"] -= self._kept_bytes[attempt.job.id]
        if plan:
            request["confinement"] = plan
            request["environment"][CONFINED_VARIABLE] = str(machine.dev_folder)
        if self._cgroups:
            grant = attempt.allocation.grants[0]
            cores = near_cores(grant, machine.units, machine.cores, machine.shape.slots)
            limits = request["memory_mib"], grant.slots, cores
            request["cgroups"], request["idle_cgroups"] = self._cgroups.create(attempt.nonce, denied, *limits)
            if self._cgroups.limits_memory:
                request["memory_mib"] = 0
        if os.access(spool.folder, os.F_OK):
            shutil.rmtree(spool.folder)
        if launch.stdin_stream:
            with suppress(FileExistsError):
                os.mkfifo(f"{spare}/input", 0o600)
        # The FIFO is open before a shepherd has it, so at no moment does a live attempt look dead.
        with open(f"{spare}/control", "r+b", buffering=0) as reader:
            control = os.open(reader.name, os.O_WRONLY | os.O_NONBLOCK)
            try:
                shepherd = self._shepherds.assign(request, [reader.fileno(), *machine.locks.files(cards)])
            except Exception:
                os.close(control)
                raise
        if not (plan or attempt.job.spec.settings.image) and len(cards) < len(machine.units):
            self._unconfined[attempt.id] = attempt
        return control, shepherd

    def _link_slurm_commands(self) -> None:
        """An earlier server's links may lead to another installation, and someone may delete the folder."""
        if not (self._has_linked and os.access(f"{self._slurm_programs}/srun", os.F_OK)):
            link_commands(self._slurm_programs)
            self._has_linked = True

    async def _end_foreign_use(self) -> None:
        """Kill each unconfined task that is seen on a GPU that is not its own."""
        while self._checks_gpu_use:
            await asyncio.sleep(_FOREIGN_USE_POLL_S)
            if not (self._unconfined and self._machine.config.confine_gpus):
                continue
            attempts, gpus = list(self._unconfined.values()), list(self._machine.units.values())
            with suppress(RuntimeError, OSError):
                for attempt, card in await asyncio.to_thread(find_foreign_use, attempts, gpus):
                    if attempt.id in self._unconfined:
                        self._foreign_cards[attempt.id] = card
                        self.signal(attempt, "KILL")

    def _watch(self, attempt: Attempt, control: int | None, shepherd: Shepherd | None) -> None:
        """Report the attempt's end once its shepherd has closed the control FIFO."""
        self._machine.use(attempt.allocation.grants[0].cards, 1)
        if control is None:
            self._control_closed(attempt, None)
        else:
            self._controls.watch(attempt.id, control, partial(self._control_closed, attempt, shepherd))

    def _control_closed(self, attempt: Attempt, shepherd: Shepherd | None) -> None:
        spool = self._spool(attempt)
        try:
            status = spool.read_status()
            result = exit_result(status)
        except RefusedError as error:
            status, result = {}, ExitResult(None, reason=str(error), cause="error")
        if result:
            if shepherd:
                self._shepherds.take_back(shepherd)
            ended_at = time.time()
            with suppress(OSError):
                ended_at = os.stat(f"{spool.folder}/status").st_mtime
                if attempt.job.spec.is_array:
                    self._kept_bytes[attempt.job.id] += spool.kept_bytes()
            self._report_node_failure(attempt, status)
            self._report(attempt, result, ended_at)
            return
        obstacle = shepherd.obstacle() if shepherd else None
        if shepherd:
            shepherd.close()
        self._report_node_failure(attempt, self._spare_status(attempt))
        if self._never_started(attempt) or obstacle:
            self._free(attempt)
            self._listener.attempt_not_started(attempt, obstacle or "a process for it could not be started")
        else:
            start_background(self._clean_up_lost(attempt))

    def _spare_status(self, attempt: Attempt) -> Json:
        """The status of an attempt whose shepherd has given its folder back."""
        return read_status(f"{self._root}/{self._spare_name(attempt)}")

    def _report_node_failure(self, attempt: Attempt, status: Json) -> None:
        if failure := status.get("node_failure"):
            self._listener.node_failed(attempt.host_grants[0].node, printable(failure))

    async def _clean_up_lost(self, attempt: Attempt) -> None:
        """The attempt keeps its GPUs until none of its processes is left."""
        for pause_s in pauses(first_s=0.01):
            # At a limit on threads or files the search fails, and is tried again.
            with suppress(RuntimeError, OSError):
                if not (pids := await asyncio.to_thread(kill_orphans, attempt.nonce)):
                    break
                note = f"its shepherd died; process {pids[0]} has yet to end"
                self._listener.attempt_progress(attempt, note)
            await asyncio.sleep(pause_s)
        start_background(asyncio.to_thread(remove_scratch, scratch_folder(attempt, self._machine.config)))
        reason, ended_at = "its shepherd process died", time.time()
        if not self._spool(attempt).path.exists():
            reason = "its folder in the spool was deleted, so nobody knows how it ended"
        if not self._is_of_this_boot(attempt):
            # Nobody knows when the machine went down, so the attempt is not charged.
            reason, ended_at = "the machine restarted while it ran", attempt.allocation.start
        self._report(attempt, ExitResult(None, reason=reason, cause="lost"), ended_at)

    def _report(self, attempt: Attempt, result: ExitResult, ended_at: float) -> None:
        if self._cgroups and self._cgroups.ran_out_of_memory(attempt.nonce):
            mib = attempt.job.spec.settings.memory_limit(attempt.allocation.slots)
            limit = f"its {mib} MiB of" if mib else "the machine's"
            result = replace(result, cause="memory", reason=f"it went over {limit} memory")
        if card := self._foreign_cards.pop(attempt.id, None):
            reason = f"it used GPU {card}, which is not its own; leave CUDA_VISIBLE_DEVICES as it is set"
            result = replace(result, cancelled=False, cause="gpu", reason=reason)
        if may_be_hardware(attempt, result):
            self._machine.scan_soon()
        self._free(attempt)
        self._listener.attempt_exited(attempt, result, ended_at)

    def _free(self, attempt: Attempt) -> None:
        self._unconfined.pop(attempt.id, None)
        self._ports.free(attempt.id)
        self._remove_cgroup(attempt)
        self._machine.use(attempt.allocation.grants[0].cards, -1)
        # The locks are freed at once, so that other users' servers have their chance.
        self._machine.locks.keep_only(self._machine.in_our_use)

    def _remove_cgroup(self, attempt: Attempt) -> None:
        if self._cgroups:
            self._cgroups.remove(attempt.nonce)
