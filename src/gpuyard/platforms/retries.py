"""Retrying a platform's requests and waiting for its operations, with progress reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from gpuyard.common.retry import Retrier
from gpuyard.platforms.errors import BusyError, NoAnswerError, ServiceError

T = TypeVar("T")

REQUEST_TIMEOUT_S = 60

_TRIES_WITHOUT_ANSWER = 4
_REMINDER_S = 60


def _minutes(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


@dataclass(frozen=True)
class RetryPolicy:
    """Says which of a service's errors are tried again, for how long, and where progress is reported."""

    wait_s: float
    report: Callable[[str], None]

    def call(self, request: Callable[[], T], is_repeatable: bool = True) -> T:
        """Send a request again while the service is busy, or gives no answer and repeating it is safe."""
        tries_left = _TRIES_WITHOUT_ANSWER if is_repeatable else 1
        reminder_at = 0.0
        for elapsed in Retrier(max(self.wait_s, REQUEST_TIMEOUT_S)):
            try:
                return request()
            except (BusyError, NoAnswerError) as error:
                if isinstance(error, NoAnswerError):
                    tries_left -= 1
                if not tries_left:
                    raise
                if elapsed >= reminder_at:
                    self.report(f"trying again: {error}")
                    reminder_at = elapsed + _REMINDER_S
                last = error
        raise last

    def wait(self, subject: str, progress: Callable[[], str | None]) -> None:
        """Poll an operation until it ends. `progress` returns its current step, or None once it is done."""
        shown, shown_at = None, 0.0
        for elapsed in Retrier(self.wait_s):
            try:
                state = progress()
            except NoAnswerError:
                state = "the service does not answer"
            if state is None:
                return
            if state != shown or elapsed - shown_at >= _REMINDER_S:
                self.report(f"{subject}: {state} ({_minutes(elapsed)})")
                shown, shown_at = state, elapsed
        raise ServiceError(
            f"not done after {_minutes(self.wait_s)} ({shown}); it goes on, and another apply waits for it"
        )

    def wait_out(self, obstacle: Callable[[], str | None], remedy: str) -> None:
        """Wait for something other than the service, such as a job. `obstacle` names it while it lasts."""
        reported = None
        for _ in Retrier(self.wait_s, longest_pause_s=5):
            if not (found := obstacle()):
                return
            if found != reported:
                self.report(f"waiting for {found}")
                reported = found
        raise ServiceError(f"gave up waiting for {reported}; {remedy}")
