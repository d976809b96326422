"""Turns an attempt, or a command inside one, into the request that a shepherd runs."""

import os
import resource
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import owner_of
from gpuyard.batch.runner import INPUT_CUT_OFF, INPUT_TIMEOUT_S
from gpuyard.batch.state.attempt import Attempt
from gpuyard.common.errors import RefusedError
from gpuyard.dialects.base import TaskHost
from gpuyard.jobs.commands import IMAGE_SHELL, CommandSpec
from gpuyard.jobs.spool import Spool, disk_reserve, output_cap, over_cap
from gpuyard.jobs.types import LaunchSpec, SignalTarget
from gpuyard.runners.gpu_environment import (
    ORDER_VARIABLES,
    VISIBILITY_VARIABLES,
    device_ids,
    job_environment,
    renumbered,
)
from gpuyard.runners.local.confinement import CONFINED_VARIABLE
from gpuyard.runners.local.containers import gpu_options, in_container, into_container
from gpuyard.runners.local.node import LocalNode
from gpuyard.runners.local.orphans import RLIMIT_LOCKS, process_tag
from gpuyard.runners.local.shepherd.processes import COMMAND_VARIABLE
from gpuyard.runners.task import (
    TimeLimits,
    attempt_variables,
    build_task,
    hook_environment,
    is_for_handlers,
    torch_variables,
)

if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import CommandRequest, Hooks, Limits, ShepherdRequest

_BASH = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
_CONTAINER_GPUS = "NVIDIA_VISIBLE_DEVICES"
_LOOPBACK = "127.0.0.1"
_PROGRAMS = os.path.dirname(sys.executable)


def scratch_folder(attempt: Attempt, config: Config) -> str:
    return f"{config.scratch.rstrip('/')}/{attempt.job.id}.{attempt.task}.gpuyard-{attempt.nonce}"


def build_request(
    attempt: Attempt,
    launch: LaunchSpec,
    machine: LocalNode,
    spool: Spool,
    spare: str,
    is_confined: bool,
    torch_port: int | None,
    server_environment: Mapping[str, str],
    slurm_programs: str,
) -> "ShepherdRequest":
    """`is_confined` says that the other GPUs will be hidden from the task."""
    config, spec = machine.config, attempt.job.spec
    image, scratch = spec.settings.image, scratch_folder(attempt, config)
    gpus = [machine.units[card] for card in attempt.host_grants[0].cards]
    seen = renumbered(gpus) if is_confined or image else gpus
    shell = "/bin/sh" if image else config.shell or _BASH
    host = TaskHost(machine.arch, scratch, shell, device_ids(seen), sys.prefix, _PROGRAMS, server_environment)
    host = host if image else host._replace(slurm_programs=slurm_programs)
    task = build_task(attempt, launch, owner_of(attempt.job, config), config, host, lambda _: True)
    argv, cleanup, user = task.argv, None, task.user
    inherited = _with_torch_variables(task.environment, attempt, torch_port)
    environment = job_environment(inherited, seen, machine.gpus, launch.gpu_ids or config.gpu_ids)
    if image or _CONTAINER_GPUS in environment:
        # NVIDIA's container runtime obeys this. An image's GPUs come from Podman's options.
        own = [gpu.view.uuid for gpu in gpus if gpu.vendor == "nvidia" and gpu.view.uuid and not image]
        environment[_CONTAINER_GPUS] = ",".join(own) or "void"
    has_scratch = bool(task.scratch_files) or spec.dialect.has_temporary_folder
    if image:
        volumes = [task.folder, *([scratch] if has_scratch else []), *launch.volumes]
        options = gpu_options(gpus, machine.dev_folder) + (["--tty"] if launch.terminal else [])
        podman, cleanup, environment = in_container(
            _container(attempt), image, user.uid, task.folder, volumes, options, environment
        )
        argv = [*podman, *argv]
    limits = [(getattr(resource, f"RLIMIT_{name}"), *values) for name, values in task.limits.items()]
    cap = output_cap(spare, config.max_output_mib)
    return {
        "spare": spare,
        "spool": spool.folder,
        "argv": argv,
        "cleanup": cleanup,
        "environment": environment,
        "user": None if user.uid == os.geteuid() else (user.uid, user.gid, user.gids),
        "cgroups": [],
        "idle_cgroups": [],
        "confinement": None,
        "folder": task.folder,
        "umask": launch.umask,
        "scratch": scratch if has_scratch else None,
        "scratch_files": task.scratch_files,
        # An earlier run may have taken the start of a pipe.
        "stdin": launch.stdin and launch.stdin | {"was_read": attempt.number > 1},
        "stdin_stream": launch.stdin_stream,
        "input_timeout_s": INPUT_TIMEOUT_S,
        "input_cut_off": INPUT_CUT_OFF,
        "terminal": launch.terminal,
        "input": task.input,
        "outputs": task.outputs["files"],
        "append_output": task.append_output,
        "makes_folders": task.makes_folders,
        "kept": [] if launch.terminal else task.outputs["kept"],
        "output_cap": cap,
        "over_cap": over_cap(cap),
        "disk_reserve": disk_reserve(spare),
        "path_variables": task.path_variables,
        "limits": [*limits, (RLIMIT_LOCKS, process_tag(attempt.nonce), None)],
        "memory_mib": task.memory_mib,
        "time_limits": changeable_limits(attempt, task.deadlines),
        "grace_s": task.deadlines.grace_s,
        "notify_s": task.deadlines.notify_s,
        "hooks": _hooks(attempt, config),
    }


def changeable_limits(attempt: Attempt, limits: TimeLimits) -> "Limits":
    warnings = [(each.after_s, *aimed_signal(attempt, each.signal, each.target)) for each in limits.warnings]
    return {"runtime_s": limits.runtime_s, "limit_signal": limits.limit_signal, "warnings": warnings}


def aimed_signal(attempt: Attempt, name: str, target: SignalTarget) -> tuple[str, str]:
    return name, "handlers" if target == "job" and is_for_handlers(attempt, name) else target


def build_command(
    attempt: Attempt,
    launch: LaunchSpec,
    name: str,
    spec: CommandSpec,
    machine: LocalNode,
    is_confined: bool,
    server_environment: Mapping[str, str],
) -> "CommandRequest":
    image, grant = attempt.job.spec.settings.image, attempt.host_grants[0]
    gpu_variables = [*VISIBILITY_VARIABLES, *ORDER_VARIABLES]
    pinned = [*attempt_variables(attempt, grant), _CONTAINER_GPUS, CONFINED_VARIABLE, *gpu_variables]
    environment = {variable: value for variable, value in spec.environment.items() if variable not in pinned}
    imposed = {} if image else dict(server_environment)
    if spec.gpus is not None:
        if missing := [card for card in grant.cards if card not in machine.units]:
            raise RefusedError(f"GPU {missing[0]} of job {attempt.label} is gone; see `gpuyard nodes`")
        gpus = [machine.units[card] for card in grant.cards]
        seen = renumbered(gpus) if is_confined or image else gpus
        chosen = [seen[position] for position in dict.fromkeys(spec.gpus)]
        imposed |= job_environment({}, chosen, machine.gpus, launch.gpu_ids or machine.config.gpu_ids)
    if image:
        tag, passed = f"{COMMAND_VARIABLE}={name}", environment | imposed
        passed.pop(COMMAND_VARIABLE, None)
        folder = spec.folder and os.path.join(
            launch.cwd or owner_of(attempt.job, machine.config).home, spec.folder
        )
        podman, environment = into_container(_container(attempt), folder, bool(spec.terminal), tag, passed)
        argv = [*podman, *(spec.argv or IMAGE_SHELL)]
    else:
        # Not a login shell, which would set PATH anew and lose the job's.
        argv = spec.argv or [owner_of(attempt.job, machine.config).shell]
    return {
        "argv": argv,
        "environment": environment,
        "inherit_environment": spec.inherit_environment or bool(image),
        "pinned": pinned,
        "imposed": imposed,
        "folder": None if image else spec.folder,
        "terminal": spec.terminal,
        "step": spec.step,
        "address": None,
        "is_in_container": bool(image),
    }


def _container(attempt: Attempt) -> str:
    return f"gpuyard-{attempt.nonce}"


def _hooks(attempt: Attempt, config: Config) -> "Hooks | None":
    if not (config.prolog or config.epilog):
        return None
    return {
        "prolog": config.prolog,
        "epilog": config.epilog,
        "timeout_s": config.prolog_timeout_s,
        "environment": hook_environment(attempt, attempt.host_grants[0]),
    }


def _with_torch_variables(environment: dict[str, str], attempt: Attempt, port: int | None) -> dict[str, str]:
    """A job's own values win, unless it has asked for nodes. Only a parallel job gets more than the port."""
    if not port:
        return environment
    torch = torch_variables(attempt, 0, _LOOPBACK, port)
    if attempt.job.spec.settings.every_host:
        return environment | torch
    own = {name: value for name, value in environment.items() if name in ("MASTER_ADDR", "MASTER_PORT")}
    address = {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port)} | own
    return torch | address | {f"PET_{name}": value for name, value in address.items()} | environment
