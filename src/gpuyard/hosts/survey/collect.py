"""Getting hosts' surveys: from the hosts, from saved snapshots, or from the capture that stands in."""

import atexit
import getpass
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import cache
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from gpuyard.common.environment import pretend_source
from gpuyard.common.errors import GpuyardError, NotFoundError
from gpuyard.common.host_names import Target, parse_target
from gpuyard.common.parallel import in_parallel
from gpuyard.hosts.survey.reading import (
    Shell,
    Survey,
    load_survey,
    run_here,
    survey_host,
    survey_this_machine,
)
from gpuyard.remote.ssh import Login, open_transport
from gpuyard.remote.transport import PasswordNeededError, Transport
from gpuyard.spec.schema import Ssh

SurveyResult = Survey | GpuyardError
"""A host's survey, or why it could not be read. One host's failure does not hide the others."""


def connect(target: Target, ssh: Ssh) -> Transport:
    return open_transport(target, Login(**ssh.model_dump()))


def survey_hosts(configs: Mapping[Transport, str | None], parallel: int) -> list[SurveyResult]:
    """Survey live hosts. `configs` gives the container runtime's config file, where the spec names one."""
    results = _survey_in_parallel(configs, parallel)
    locked = {each: configs[each] for each in configs if isinstance(results[each], PasswordNeededError)}
    # The main thread asks, because Ctrl-C at the prompt would not reach a worker.
    if locked and sys.stdin.isatty():
        password = _sudo_password()
        for transport in locked:
            transport.sudo_password = password
        results |= _survey_in_parallel(locked, parallel)
    return list(results.values())


@cache
def _sudo_password() -> str:
    return getpass.getpass("sudo password for the hosts: ")


def _survey_in_parallel(
    configs: Mapping[Transport, str | None], parallel: int
) -> dict[Transport, SurveyResult]:
    def survey(transport: Transport) -> SurveyResult:
        try:
            with closing(transport):
                return survey_host(transport, configs[transport])
        except GpuyardError as error:
            return error
        finally:
            progress.advance(task)

    is_shown = sys.stderr.isatty() and len(configs) > 1
    with Progress(console=Console(stderr=True), transient=True, disable=not is_shown) as progress:
        task = progress.add_task("Surveying hosts", total=len(configs))
        return dict(zip(configs, in_parallel(survey, configs, parallel), strict=True))


def saved_snapshots(folder: Path) -> dict[str, Path]:
    """List the snapshots in a folder, by the name of their host."""
    entries = (each for each in sorted(folder.iterdir()) if not each.name.startswith("."))
    return {re.sub(r"\.(tar(\.\w+)?|tgz|txt|xml|umockdev)$", "", each.name): each for each in entries}


def _saved_survey(saved: dict[str, Path], target: Target) -> SurveyResult:
    if not (path := saved.get(target.file_name) or saved.get(target.name)):
        remedy = "save one with `gpuyard snapshot --host` or `gpuyard plan --save`"
        return NotFoundError(f"there is no snapshot {target.file_name}.tar.gz; {remedy}")
    try:
        return load_survey(str(path))
    except GpuyardError as error:
        return error


def collect_surveys(
    configs: Mapping[Target, str | None], ssh: Ssh, snapshots: Path | None, parallel: int
) -> Iterable[SurveyResult]:
    """Get each host's survey: from `snapshots` if given, else from GPUYARD_SNAPSHOT if set, else live."""
    if snapshots:
        saved = saved_snapshots(snapshots)
        return (_saved_survey(saved, target) for target in configs)
    if capture := pretend_source():
        return [load_survey(capture)] * len(configs)
    return survey_hosts({connect(target, ssh): config for target, config in configs.items()}, parallel)


def survey_one(host: str | None, ssh: Ssh | None, source: str | None = None) -> tuple[Survey, Shell | None]:
    """Survey a capture, a host or this machine. For a live one, also return the way to run scripts there."""
    if capture := source or pretend_source():
        return load_survey(capture), None
    if not host:
        return survey_this_machine(), run_here
    transport = connect(parse_target(host), ssh or Ssh())
    atexit.register(transport.close)
    (survey,) = survey_hosts({transport: None}, parallel=1)
    if isinstance(survey, GpuyardError):
        raise GpuyardError(f"{host}: {survey}") from survey
    return survey, transport.run
