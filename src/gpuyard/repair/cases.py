"""Opens and closes the cards' cases in the record, and decides when to stop trying. It touches no GPU."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuyard.common.text import counted
from gpuyard.hardware.source import Scan
from gpuyard.health.record import Record
from gpuyard.health.repair_policy import Policy
from gpuyard.health.repairs import Case, Repair, Repairs
from gpuyard.repair.remedies import Card, diagnose, next_remedy, reset_together

TRIES_DAYS = 7
_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S


class Failure(NamedTuple):
    text: str
    is_final: bool = False
    """No greater step would help."""


def review(record: Record, cards: Mapping[str, Card], scan: Scan, policy: Policy, now: float) -> None:
    """Open a case for each new fault, and give up on the cards that have had their chances."""
    repairs = record.repairs
    busy = repairs.current.affected if repairs.current and repairs.current.stage != "draining" else ()
    for card in cards.values():
        case = repairs.case_of(card.address)
        # An older scan still shows the faults that the repair has cured.
        if (
            card.is_disabled
            or card.address in busy
            or scan.started_at <= repairs.ended_at.get(card.address, 0)
        ):
            continue
        if (not case or case.state == "closed") and (found := diagnose(card, record)):
            is_relapse = case and now < case.repaired_at + policy.relapse_hours * _HOUR_S
            if not is_relapse and policy.mode == "off":
                continue
            case = open_case(record, card, now)
            if found[0] == "reboot" or not card.gpu:
                case.incident = f"reboot {repairs.count_begun}"
            else:
                first = reset_together(card.gpu, cards, scan.inventory.links)[0]
                case.incident = f"{first} {repairs.count_begun}"
            if is_relapse:
                within = f"within {policy.relapse_hours:g} hours of its repair"
                _give_up(repairs, case, f"it failed again {within} ({case.fault})")
        if case and case.state == "open":
            remedy = next_remedy(card, record)
            tries = sum(each > now - TRIES_DAYS * _DAY_S for each in case.tries)
            if remedy == "service":
                found = diagnose(card, record)
                _give_up(
                    repairs,
                    case,
                    f"no software cures its fault ({summary(found[1].text) if found else case.fault})",
                )
            elif remedy != "test" and tries >= policy.tries:
                _give_up(
                    repairs,
                    case,
                    f"it has had {counted(tries, 'repair')} in {TRIES_DAYS} days ({case.fault})",
                )


def summary(text: str) -> str:
    """A fault's text without its advice."""
    return text.partition("; ")[0]


def open_case(record: Record, card: Card, now: float) -> Case:
    if not (case := record.repairs.case_of(card.address)):
        record.repairs.cases.append(case := Case(card.address, card.uuid, card.model))
    if found := diagnose(card, record):
        case.fault = summary(found[1].text)
    case.state, case.note, case.opened_at = "open", "", now
    return case


def _give_up(repairs: Repairs, case: Case, why: str) -> None:
    case.state, case.note = "needs_service", why
    repairs.add_event("GPUNeedsService", f"{case.model} at {case.address} stays out, since {why}")


def begin(record: Record, repair: Repair, now: float) -> None:
    repairs = record.repairs
    repairs.current, repair.boot_id = repair, record.boot.id
    repair.stage = "testing" if repair.step == "test" else "acting"
    cases = [case for address in repair.cards if (case := repairs.case_of(address))]
    for case in cases if repair.step != "test" else ():
        case.tries = [*(each for each in case.tries if each > now - TRIES_DAYS * _DAY_S), now]
    faults = "; ".join(f"{case.model} at {case.address}: {case.fault}" for case in cases)
    if repair.step == "reboot":
        why = "as a manager has ordered" if repair.is_ordered else f"for {faults}"
        repairs.add_event("HostRebootStarted", f"the host is rebooting, {why}")
    elif repair.step == "reset":
        repairs.add_event("GPUResetStarted", f"resetting {faults}")


def conclude(
    record: Record, cards: Mapping[str, Card], verdicts: Mapping[str, Failure | None], now: float
) -> None:
    """End the repair that is under way. The GPUs without a failure return."""
    repairs, repair = record.repairs, record.repairs.current
    assert repair
    repairs.current = None
    repairs.ended_at |= dict.fromkeys(repair.affected, now)
    for address, failure in verdicts.items():
        case = repairs.case_of(address)
        if not failure:
            record.boot.failed_steps.pop(address, None)
            if case and case.state == "open":
                case.state, case.note, case.incident = "closed", "", ""
                if case.tries and case.tries[-1] >= case.opened_at:
                    case.repaired_at = now
                text = (
                    f"{case.model} at {address} has passed a kernel and a memory test, and is back in service"
                )
                repairs.add_event("GPURepaired", text)
        elif address in cards and not (case and case.state == "needs_service"):
            case = case if case and case.state == "open" else open_case(record, cards[address], now)
            case.fault = case.fault or failure.text
            case.note = f"its {repair.step} failed: {failure.text}"
            repairs.add_event("GPURepairFailed", f"{cards[address]}: {case.note}")
            if failure.is_final or repair.step == "reboot":
                _give_up(repairs, case, failure.text if failure.is_final else case.note)
            else:
                record.boot.failed_steps[address] = repair.step
