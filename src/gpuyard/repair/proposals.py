"""Turns the open cases of a machine into the repairs that could be made next."""

import hashlib
import shlex
from collections.abc import Iterator

from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.repair_policy import Step
from gpuyard.health.repairs import Repair
from gpuyard.repair.remedies import REBOOT, Card, cards_of, next_remedy, reset_command, reset_together


def propose_all(monitor: HealthMonitor) -> Iterator[Repair]:
    return (repair for card in _open_cards(monitor) if (repair := propose(monitor, card)))


def propose(monitor: HealthMonitor, card: Card) -> Repair | None:
    """Return the least repair for the card, or None if it needs service."""
    remedy = next_remedy(card, monitor.record)
    if remedy == "service":
        return None
    if remedy == "reboot":
        return propose_reboot(monitor)
    group = [card.address]
    if remedy == "reset" and card.gpu:
        group = reset_together(card.gpu, cards_of(monitor), monitor.scan.inventory.links)
    faulty = {card.address, *(each.address for each in _open_cards(monitor))}
    return _repair(monitor, remedy, [each for each in group if each in faulty], group)


def propose_reboot(monitor: HealthMonitor) -> Repair:
    faulty = [card.address for card in _open_cards(monitor) if next_remedy(card, monitor.record) == "reboot"]
    return _repair(monitor, "reboot", faulty, list(monitor.faults))


def _open_cards(monitor: HealthMonitor) -> list[Card]:
    addresses = {case.address for case in monitor.record.repairs.cases if case.state == "open"}
    return [card for card in cards_of(monitor).values() if card.address in addresses and not card.is_disabled]


def _repair(monitor: HealthMonitor, step: Step, cards: list[str], affected: list[str]) -> Repair:
    """The id stays the same while the repair waits, also over a restart, and changes once any has begun."""
    facts = monitor.record.boot.id, monitor.record.repairs.count_begun, step, affected
    return Repair(hashlib.sha256(repr(facts).encode()).hexdigest()[:16], step, cards, affected)


def command_of(monitor: HealthMonitor, repair: Repair, card: Card) -> str | None:
    if repair.step == "reset" and card.gpu:
        return shlex.join(reset_command(card.gpu, [gpu for gpu in monitor.gpus if gpu.id in repair.affected]))
    return shlex.join(REBOOT) if repair.step == "reboot" else None
