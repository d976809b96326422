"""The errors of a platform's service, the same for every SDK and command-line tool."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import requires

from gpuyard.common.errors import GpuyardError, RefusedError


class ServiceError(GpuyardError):
    """A platform refused a request, or failed to carry it out."""


class BusyError(ServiceError):
    """The service is busy or throttling. The request had no effect."""


class NoAnswerError(ServiceError):
    """No answer came. The request may or may not have taken effect."""


class AbsentError(ServiceError):
    """What the request names does not exist."""


class ExistsError(ServiceError):
    """What the request would create exists."""


class NoCapacityError(ServiceError):
    """The zone has no such machine to give now. Nothing was made."""


class NameTakenError(RefusedError):
    """Something that gpuyard did not create has a name that the spec needs."""

    def __init__(self, subject: str = "a node pool of this name", can_import: bool = True) -> None:
        remedy = "choose another name" + ", or `gpuyard import` it" * can_import
        super().__init__(f"there is {subject} that the spec did not make; {remedy}")


def error_for_status(status: int, message: str) -> ServiceError:
    kinds = {404: AbsentError, 409: ExistsError, 429: BusyError}
    return NoAnswerError(message) if status >= 500 else kinds.get(status, ServiceError)(message)


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of an SDK into an error with the pip command that installs it."""
    try:
        yield
    except ImportError as error:
        lines = (line.partition(";") for line in requires("gpuyard") or ())
        packages = [package.strip() for package, _, marker in lines if extra in marker]
        command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
        raise GpuyardError(
            f"this platform needs gpuyard's extra [{extra}]; install it with: {command}"
        ) from error
