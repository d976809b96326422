"""Carries out `gpuyard gpu repair`, and tells `gpu status` what a repair would do."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from gpuyard.common import paths
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import listed
from gpuyard.hardware.source import scan
from gpuyard.health.commands import find_address
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.repair_policy import Step
from gpuyard.health.repairs import Repair
from gpuyard.repair import cases
from gpuyard.repair.holders import holders_of
from gpuyard.repair.procedure import Procedure, sole_repairer
from gpuyard.repair.proposals import command_of, propose
from gpuyard.repair.remedies import Card, cards_of, diagnose

# The agent or the server takes the lock for a moment whenever it looks for work.
_LOCK_WAIT_S = 3


@dataclass(frozen=True)
class Advice:
    step: Step
    command: str | None
    is_automatic: bool
    text: str


def advise(monitor: HealthMonitor) -> dict[str, Advice]:
    """Describe the next step for each GPU that has one, by address."""
    repairs, advice = monitor.record.repairs, {}
    for address, card in cards_of(monitor).items():
        case, current = repairs.case_of(address), repairs.current
        state = case.state if case else "closed"
        is_due = state == "open" or (state == "closed" and diagnose(card, monitor.record))
        if not is_due or (current and current.stage != "draining" and address in current.affected):
            continue
        if repair := propose(monitor, card):
            command = command_of(monitor, repair, card)
            what = f"`{command}`" if command else "a kernel and a memory test"
            is_automatic = repairs.policy.allows(repair.step) and not card.is_disabled
            if is_automatic:
                users = _users(monitor, repair)
                when = f"once {users} has let go" if users else "when it is free and has its turn"
                text = f"{address}: repair runs {what} {when}; see `gpuyard repairs`"
            else:
                why = "it is disabled" if card.is_disabled else f'repair is "{repairs.policy.mode}"'
                text = f"{address}: {why}; `gpuyard gpu repair {address}` would run {what}"
            advice[address] = Advice(repair.step, command, is_automatic, text)
    return advice


def _users(monitor: HealthMonitor, repair: Repair) -> str | None:
    holders = holders_of(gpu for gpu in monitor.gpus if gpu.id in repair.affected)
    names = dict.fromkeys(str(each) for each in holders if each.must_be_awaited)
    return listed(names) if names else None


def repair_once(
    snapshot: str | None, name: str, say: Callable[[str], None], confirm_reboot: Callable[[], None]
) -> str:
    """Run the next step and the test, whatever the settings and the limits say."""
    if snapshot:
        raise RefusedError("a simulated machine is never repaired; `gpuyard gpu status` shows what would run")
    if os.geteuid() != 0:
        raise RefusedError("a repair needs root; run this with sudo")
    if paths.on_host(paths.MAINTENANCE).exists():
        raise RefusedError("`gpuyard apply` is servicing this host; try again when it has ended")
    with sole_repairer(_LOCK_WAIT_S) as is_sole:
        if not is_sole:
            raise RefusedError("a repair is under way on this host; see `gpuyard gpu status`")
        with closing(HealthMonitor(None, scan(None))) as monitor:
            card = cards_of(monitor)[find_address(monitor, name)]
            current = monitor.record.repairs.current
            if current and current.stage != "draining":
                say(f"finishing the {current.step} that was begun earlier")
            else:
                _begin(monitor, card, say, confirm_reboot)
            Procedure(monitor).run()
            case = monitor.record.repairs.case_of(card.address)
    if case and case.state != "closed":
        then = (
            "`gpuyard gpu status` shows the next step" if case.state == "open" else "see `gpuyard gpu report`"
        )
        raise GpuyardError(f"{card} stays out: {case.note or 'it has not been repaired yet'}; {then}")
    return f"{card} has passed a kernel and a memory test" if case else "that repair has ended"


def _begin(
    monitor: HealthMonitor, card: Card, say: Callable[[str], None], confirm_reboot: Callable[[], None]
) -> None:
    case, found = monitor.record.repairs.case_of(card.address), diagnose(card, monitor.record)
    if not found and (not case or case.state == "closed"):
        other = f": {card.faults[0].text}" if card.faults else ""
        raise RefusedError(f"{card} has no fault that a reset or a reboot cures{other}")
    if not (repair := propose(monitor, card)):
        raise RefusedError(f"no software cures {card}; `gpuyard gpu report` gathers what its vendor asks for")
    if repair.step == "reboot":
        confirm_reboot()
    if users := _users(monitor, repair):
        raise RefusedError(f"the {repair.step} would disturb {users}; end that first")
    with monitor.editing() as record:
        cases.open_case(record, card, time.time())
        repair.cards = sorted({card.address, *repair.cards})
        cases.begin(record, repair, time.time())
    command = command_of(monitor, repair, card)
    say(f"running `{command}`" if command else f"testing {card}")
    if repair.step == "reboot":
        say("the agent or the system service then tests the GPU; on a host with neither, run this again")
