"""Writes the scripts that a pod runs: the one for a task, and those for further commands in it."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from gpuyard.batch.config.kubernetes import KubernetesConfig
from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import User
from gpuyard.batch.state.attempt import Attempt
from gpuyard.dialects.base import TaskHost
from gpuyard.dialects.gridengine.dialect import HOST_FILE
from gpuyard.hardware.vendors.table import VENDORS
from gpuyard.jobs.commands import IMAGE_SHELL, CommandSpec
from gpuyard.jobs.folders import is_below
from gpuyard.jobs.spool import Stream
from gpuyard.jobs.types import LaunchSpec
from gpuyard.runners.kubernetes.pods.manifests import DRIVER_VARIABLE, HOSTS_FILE, host_name
from gpuyard.runners.kubernetes.worker.environment import SEARCH_PATHS, exports, is_passed
from gpuyard.runners.kubernetes.worker.kit import (
    SCRATCH,
    SECRET_FOLDER,
    SLURM_PROGRAMS,
    WORK_FOLDER,
    programs_folder,
)
from gpuyard.runners.task import (
    MPI_HOST_FILE,
    attempt_variables,
    build_task,
    host_file,
    mpi_host_file,
    torch_variables,
)

_SET_BY_IMAGE = ("PATH", "PWD", "SHELL")
# For each resource limit: ulimit's option, and the bytes in its unit.
_ULIMITS = {
    "AS": ("v", 1024),
    "DATA": ("d", 1024),
    "STACK": ("s", 1024),
    "MEMLOCK": ("l", 1024),
    "CORE": ("c", 512),
    "FSIZE": ("f", 512),
    "CPU": ("t", 1),
    "NOFILE": ("n", 1),
}
_REDIRECTIONS = {
    "stdin": ("can_read", "input", "<"),
    "stdout": ("can_append", "output", ">>"),
    "stderr": ("can_append", "output", "2>>"),
}
_NOT_LITERAL = re.compile(rb"[\\%\x00]|^-")
# This stands for bash or sh, whichever the image has.
_ANY_SHELL = "\0"
_FIND_SHELL = "shell=/bin/sh; [ ! -x /bin/bash ] || shell=/bin/bash"
_MARK_SHELL = f'read -r own_pid _ < /proc/self/stat; echo "$own_pid" > {SCRATCH}/shell'


def printf_format(data: bytes) -> str:
    """Return a format with which the shell's own `printf` writes exactly these bytes."""
    return os.fsdecode(_NOT_LITERAL.sub(lambda found: b"\\%03o" % found[0][0], data))


def is_shared(path: str, settings: KubernetesConfig, for_writing: bool = False) -> bool:
    """Whether a pod has the same file under this path as the machine that jobs are submitted on."""
    above = [each for each in settings.volumes if is_below(path, each.path)]
    nearest = max(above, key=lambda each: len(each.path), default=None)
    return bool(nearest and not (for_writing and nearest.read_only))


def can_write(path: str, settings: KubernetesConfig) -> bool:
    return path == os.devnull or is_shared(path, settings, for_writing=True)


def member_variables(attempt: Attempt, rank: int, master_address: str) -> dict[str, object]:
    """Return the variables that differ between a task's hosts."""
    grant = attempt.host_grants[rank]
    variables: dict[str, object] = {"HOSTNAME": grant.node, "GPUYARD_NODE": grant.node}
    return variables | attempt_variables(attempt, grant) | torch_variables(attempt, rank, master_address)


class TaskScript:
    """The scripts that a pod runs for one attempt: its task, and further commands. They use worker.sh."""

    def __init__(self, attempt: Attempt, launch: LaunchSpec, user: User, config: Config, arch: str) -> None:
        self._attempt, self._launch = attempt, launch
        self._settings = config.kubernetes.for_folder(launch.cwd, launch.folder_key)
        self._programs = programs_folder(arch)
        # A container has only its own GPUs, which count from 0.
        gpu_ids = [str(number) for number in range(len(attempt.host_grants[0].cards))]
        host = TaskHost(arch, SCRATCH, config.shell or _ANY_SHELL, gpu_ids, SECRET_FOLDER, self._programs)
        # The submitted variables reach the pod in its Secret, and not with each task.
        bare = replace(launch, environment={})
        self._build = partial(build_task, attempt, bare, user, config, host)
        self.task = self._build(partial(can_write, settings=self._settings))

    def files(self, addresses: Mapping[str, str]) -> dict[str, str]:
        """The files that each of the task's pods needs. `addresses` has the pod's address for each node."""
        files, is_gang = dict(self.task.scratch_files), len(addresses) > 1
        for name, listing in ((HOST_FILE, host_file), (MPI_HOST_FILE, mpi_host_file)):
            if name in files or is_gang:
                files[name] = listing(self._attempt, addresses)
        names = "".join(f"{address} {node} {host_name(node)}\n" for node, address in addresses.items())
        hosts = {HOSTS_FILE: f"127.0.0.1 localhost\n::1 localhost\n{names}"} if is_gang else {}
        return {f"{SCRATCH}/{name}": text for name, text in files.items()} | hosts

    def text(self, master_address: str) -> str:
        task, variables = self.task, self._variables(0, master_address)
        lines = [exports(variables), *self._search_paths(self._launch.environment), _MARK_SHELL]
        lines += [
            f"umask {self._launch.umask:o}",
            *(["open_input input"] if self._launch.stdin_stream else []),
        ]
        lines += [self._change_folder(), *self._open_files(), *self._ulimits()]
        if task.argv[0] == _ANY_SHELL:
            lines.append(_FIND_SHELL)
        lines.append(f"set -- {shlex.join(task.argv)}".replace(shlex.quote(_ANY_SHELL), '"$shell"'))
        # The submitted variables come last, so that they change no line above.
        return "\n".join([*lines, self._submitted_variables(variables), *self._run(), ""])

    def command_text(
        self, name: str, spec: CommandSpec, rank: int, master_address: str, vendor: str | None
    ) -> str:
        """The script of a further command on the host of this rank, whose GPUs are of this vendor."""
        variables, given = self._variables(rank, master_address), spec.environment
        is_from_pod = self._programs in given.get("PATH", "").split(":")
        passed = {key: text for key, text in given.items() if is_passed(key, is_from_pod)}
        grant = self._attempt.host_grants[rank]
        own = {"HOSTNAME": grant.node, "GPUYARD_NODE": grant.node, **attempt_variables(self._attempt, grant)}
        lines = [f". {SECRET_FOLDER}/worker", exports(variables if spec.inherit_environment else own)]
        lines += self._search_paths((self._launch.environment if spec.inherit_environment else {}) | given)
        lines += [f"umask {self._launch.umask:o}", *([] if spec.terminal else [f"open_input {name}.input"])]
        if spec.folder and spec.folder != self.task.folder:
            lines.append(f"cd {shlex.quote(spec.folder)} || exit 1")
        else:
            lines.append(f"{self.enter_folder()} || exit 1")
        lines += self._ulimits()
        lines += [f"set -- {shlex.join(spec.argv or IMAGE_SHELL)}"]
        lines += [self._submitted_variables(variables)] if spec.inherit_environment else []
        support = next((each for key, each in VENDORS.items() if key == vendor), None)
        if spec.gpus is not None and support:
            own |= support.show(list(map(str, spec.gpus)), None, {}) if spec.gpus else support.hide
        return "\n".join([*lines, exports(passed | own), 'exec "$@"', ""])

    @property
    def unshared_outputs(self) -> dict[Stream, tuple[str, str]]:
        """The files that were asked for, of those streams that the server keeps in their place."""
        asked = self._build(lambda _: True).outputs["files"] if self.task.outputs["kept"] else {}
        return {stream: asked[stream] for stream in self.task.outputs["kept"] if stream in asked}

    @property
    def is_folder_home(self) -> bool:
        return self._launch.cwd is None or self.task.folder == self.task.user.home

    def _change_folder(self) -> str:
        """A line that enters the task's working folder, or ends the task."""
        if self._has_exact_folder:
            return shlex.join(
                ["need", "folder", f"can't chdir to {self.task.folder}", "cd", self.task.folder]
            )
        return self.enter_folder()

    @property
    def _has_exact_folder(self) -> bool:
        return self._launch.folder_key is not None or is_shared(self.task.folder, self._settings)

    def enter_folder(self) -> str:
        """A command that enters the task's working folder, or fails."""
        line = f"cd {shlex.quote(self.task.folder)}"
        if self._has_exact_folder:
            return line
        choices = [f'{line} && [ "$PWD" != / ]'] if self._launch.cwd else []
        return f"{{ {' || '.join([*choices, f'cd {WORK_FOLDER}', f'cd {SCRATCH}/tmp'])}; }} 2> /dev/null"

    def _variables(self, rank: int, master_address: str) -> dict[str, object]:
        task, user = self.task, self.task.user
        variables: dict[str, object] = {"USER": user.name, "LOGNAME": user.name, "TMPDIR": f"{SCRATCH}/tmp"}
        variables |= {name: text for name, text in task.environment.items() if name not in _SET_BY_IMAGE}
        variables |= member_variables(self._attempt, rank, master_address)
        has_home = is_shared(user.home, self._settings) or (self._launch.folder_key and self.is_folder_home)
        return variables | {
            "HOME": user.home if has_home else WORK_FOLDER if self.is_folder_home else SCRATCH
        }

    def _submitted_variables(self, own: Mapping[str, object]) -> str:
        """Set the submitter's variables. The queue's own win over them."""
        clashing = {name: own[name] for name in own.keys() & self._launch.environment.keys()}
        return f". {SECRET_FOLDER}/environment\n{exports(clashing)}"

    def _search_paths(self, given: Mapping[str, str]) -> Iterator[str]:
        """Put the submitter's folders on shared volumes before the image's, and the others after them."""
        is_from_pod = self._programs in given.get("PATH", "").split(":")
        is_slurm = self._attempt.job.spec.options.kind == "slurm"
        for name, below in SEARCH_PATHS.items():
            driver = f"${DRIVER_VARIABLE}"
            yield f'[ -z "{driver}" ] || export {name}="${{{name}:+${name}:}}{driver}/{below}"'
            first = [each for each in given.get(name, "").split(":") if each]
            last = [] if is_from_pod else [each for each in first if not is_shared(each, self._settings)]
            first = [each for each in first if each not in last]
            if name == "PATH" and not is_from_pod:
                first.insert(0, self._programs)
            if name == "PATH":
                # Only in a Slurm job do these hide any real Slurm of the image.
                first, last = (
                    ([SLURM_PROGRAMS, *first], last) if is_slurm else (first, [SLURM_PROGRAMS, *last])
                )
            if first or last:
                before, after = (shlex.quote("".join(f":{each}" for each in part)) for part in (first, last))
                yield f'{name}={before}"${{{name}:+:${name}}}"{after}; export {name}="${{{name}#:}}"'

    def _open_files(self) -> Iterator[str]:
        task = self.task
        files = {"stdin": (task.input, "")} if task.input else {}
        for stream, (path, name) in (files | task.outputs["files"]).items():
            test, what, redirection = _REDIRECTIONS[stream]
            yield f"file={shlex.quote(path)}"
            if name and task.makes_folders:
                yield '[ -e "${file%/*}/" ] || mkdir -p "${file%/*}" 2> /dev/null'
            if name:
                yield f'[ ! -d "$file" ] || file=${{file%/}}/{shlex.quote(name)}'
            yield f'need files "can\'t open {what} file \\"$file\\"" {test} "$file"'
            if stream != "stdin" and not task.append_output:
                yield 'true > "$file"'
            yield f'exec {redirection} "$file"'
            if variable := task.path_variables.get(stream):
                yield f"{variable}=$file"
        if self._launch.merge_output:
            yield "exec 2>&1"

    def _ulimits(self) -> Iterator[str]:
        """Set the resource limits. One that is above the container's hard limit is skipped."""
        for name, values in self.task.limits.items():
            # RDMA needs all that the node allows, however little the submitting machine does.
            if name == "MEMLOCK" and len(self._attempt.host_grants) > 1:
                continue
            option, unit = _ULIMITS[name]
            for kind, value in zip("SH", values, strict=True):
                if value is not None:
                    amount = value // unit if value >= 0 else "unlimited"
                    yield f"ulimit -{kind} -{option} {amount} 2> /dev/null"

    def _run(self) -> list[str]:
        argv, others = self.task.argv, self._attempt.host_grants[1:]
        if not (others and self._attempt.job.spec.settings.every_host):
            return ['exec "$@"']
        shell, words = ('"$shell" ', argv[1:]) if argv[0] == _ANY_SHELL else ("", argv)
        qrsh, command = f"{self._programs}/qrsh -inherit -member", shell + shlex.quote(shlex.join(words))
        members = [f"{qrsh} {shlex.quote(grant.node)} exec {command} &" for grant in others]
        own = f'({_MARK_SHELL}; exec "$@") || exit'
        return [
            *members,
            "printf gpuyard-members > /proc/self/comm",
            "trap_all :",
            own,
            "until wait; do :; done",
        ]
