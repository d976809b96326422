"""The commands of `gpuyard`. A command's module is imported only when that command is needed."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

# In the order of `--help`. Each is a function or a group, in a module of this package.
_COMMANDS = {
    "scan": "scan.scan",
    "snapshot": "scan.snapshot",
    "run": "run.run",
    "submit": "submit.submit",
    "exec": "exec.exec_in_job",
    "port": "port.port",
    "slurm-commands": "slurm_commands.slurm_commands",
    "jobs": "jobs.jobs",
    "logs": "logs.logs",
    "stats": "stats.stats",
    "clean": "clean.clean",
    "why": "jobs.why",
    "cancel": "jobs.cancel",
    "hold": "jobs.hold",
    "release": "jobs.release",
    "usage": "usage.usage",
    "wait": "wait.wait",
    "fetch": "fetch.fetch",
    "rerun": "rerun.rerun",
    "extend": "jobs.extend",
    "nodes": "nodes.nodes",
    "drain": "nodes.drain",
    "resume": "nodes.resume",
    "repairs": "repairs.repairs",
    "reserve": "reservations.reserve",
    "reservations": "reservations.reservations",
    "unreserve": "reservations.unreserve",
    "serve": "server.serve",
    "reload": "server.reload",
    "stop": "server.stop",
    "dashboard": "dashboard.dashboard",
    "login": "login.login",
    "logout": "login.logout",
    "admit": "users.admit",
    "revoke": "users.revoke",
    "users": "users.users",
    "backup": "backups.backup",
    "restore": "backups.restore",
    "move-database": "backups.move_database",
    "up": "up.up",
    "down": "up.down",
    "init": "spec.init",
    "check": "spec.check",
    "schema": "spec.schema",
    "drivers": "drivers.drivers",
    "mig": "mig.mig",
    "render": "render.render",
    "plan": "plan.plan",
    "apply": "apply.apply",
    "bundle": "bundle.bundle",
    "undo": "apply.undo",
    "doctor": "doctor.doctor",
    "verify": "doctor.verify",
    "agent": "agent.agent",
    "chart": "chart.chart",
    "alerts": "chart.alerts",
    "simulate": "simulate.simulate",
    "demo": "demo.demo",
    "token": "tokens.app",
    "gpu": "gpu.app",
    "import": "import_site.app",
    "vgpu": "vgpu.app",
}
# Everything from the command's first word on belongs to the job, with or without `--`.
_CONTEXT_SETTINGS = {"run": {"allow_interspersed_args": False}}


class Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _LazyCommands()
        super().__init__(**settings)


class _LazyCommands(Mapping[str, object]):
    def __getitem__(self, name: str) -> object:
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


@cache
def _load(name: str) -> object:
    module, _, attribute = _COMMANDS[name].partition(".")
    command = getattr(import_module(f"gpuyard.cli.{module}"), attribute)
    parent = typer.Typer(rich_markup_mode=None)
    if isinstance(command, typer.Typer):
        parent.add_typer(command, name=name)
    else:
        parent.command(name, context_settings=_CONTEXT_SETTINGS.get(name))(command)
    return typer.main.get_group(parent).commands[name]
