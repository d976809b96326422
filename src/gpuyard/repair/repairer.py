"""Repairs this machine's GPUs when the server grants a turn. The agent and the local server each have one."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from gpuyard.common import paths
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import listed, printable
from gpuyard.hardware.source import Scan
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.record import Record
from gpuyard.health.repair_policy import Policy
from gpuyard.health.repairs import Repair
from gpuyard.repair import cases
from gpuyard.repair.holders import users_of
from gpuyard.repair.messages import Report, Request, Turn
from gpuyard.repair.procedure import Procedure, sole_repairer
from gpuyard.repair.proposals import propose_all, propose_reboot
from gpuyard.repair.remedies import cards_of

log = logging.getLogger(__name__)

_STEP_S = 0.2
_AFTER_AN_ERROR_S = 10


class _Inputs(NamedTuple):
    scan: Scan
    policy: Policy
    turn: Turn | None
    given_to: Mapping[str, str]


class Repairer:
    """Works in a thread, which lasts only while there is something to do."""

    def __init__(self, is_simulated: bool) -> None:
        self._is_simulated = is_simulated
        self._thread: threading.Thread | None = None
        self._inputs: _Inputs
        self._request: Request | None = None
        self._has_decided = False
        self._stored_policy: Policy | None = None
        self._reviewed: object = None
        self._logged_at = time.time()

    def update(
        self,
        health: HealthMonitor,
        policy: Policy,
        turn: Turn | None,
        given_to: Mapping[str, str],
        reboot_refusal: str | None = None,
    ) -> Report | None:
        """Take the node's state after a poll, and return its report, or None if that is not known yet.

        `given_to` names the job or the pod that has each GPU, whether or not it has opened it.
        """
        if self._is_simulated:
            return Report(reboot_refusal="its hardware is simulated")
        self._inputs = _Inputs(
            health.scan, policy, None if reboot_refusal and turn and turn.is_ordered else turn, given_to
        )
        repairs = health.record.repairs
        if self._stored_policy is None:
            self._stored_policy = repairs.policy
        if not (self._thread and self._thread.is_alive()):
            self._request, self._has_decided = None, not self._has_work(health)
            if not self._has_decided:
                self._thread = threading.Thread(target=self._work, name="repair", daemon=True)
                self._thread.start()
        for event in repairs.events:
            if event.time > self._logged_at:
                log.log(logging.WARNING if event.is_warning else logging.INFO, "%s", printable(event.text))
                self._logged_at = event.time
        if not self._has_decided:
            return None
        return Report(
            request=self._request,
            ended_order=repairs.ended_order,
            reboot_refusal=reboot_refusal,
            gpus=len(health.faults),
            incidents=tuple(sorted({each.incident for each in repairs.cases if each.incident})),
            needing_service=tuple(each.address for each in repairs.cases if each.state == "needs_service"),
            totals=repairs.totals,
        )

    def _has_work(self, monitor: HealthMonitor) -> bool:
        repairs, inputs = monitor.record.repairs, self._inputs
        is_under_way = inputs.turn or repairs.current or any(each.state == "open" for each in repairs.cases)
        return bool(is_under_way) or inputs.policy != self._stored_policy or self._needs_review(monitor)

    def _needs_review(self, monitor: HealthMonitor) -> bool:
        inputs = monitor.faults, monitor.scan, self._inputs.policy
        if inputs == self._reviewed or not any(monitor.faults.values()):
            return False
        record = deepcopy(monitor.record)
        self._review(record, monitor)
        self._reviewed = inputs if record == monitor.record else None
        return not self._reviewed

    def _review(self, record: Record, monitor: HealthMonitor) -> None:
        cases.review(record, cards_of(monitor), monitor.scan, self._inputs.policy, time.time())

    def _work(self) -> None:
        try:
            with closing(HealthMonitor(None, self._inputs.scan)) as monitor:
                while True:
                    began = time.thread_time()
                    self._step(monitor)
                    self._has_decided = True
                    if not self._has_work(monitor):
                        return
                    # Looking for holders is slow on a host with many processes.
                    time.sleep(
                        _STEP_S if not self._request else min(5, _STEP_S + 10 * (time.thread_time() - began))
                    )
        except Exception as error:
            log.error(
                "a repair can't go on for now: %s",
                error,
                exc_info=not isinstance(error, GpuyardError | OSError),
            )
            time.sleep(_AFTER_AN_ERROR_S)

    def _step(self, monitor: HealthMonitor) -> None:
        inputs = self._inputs
        monitor.scan = max(monitor.scan, inputs.scan, key=lambda each: each.started_at)
        monitor.poll()
        # `apply` unloads the driver, which looks like a loss of every GPU.
        if paths.on_host(paths.MAINTENANCE).exists():
            self._request = None
            return
        if inputs.policy != self._stored_policy or self._needs_review(monitor):
            with monitor.editing() as record:
                record.repairs.policy = inputs.policy
                self._review(record, monitor)
            self._stored_policy = inputs.policy
        with sole_repairer() as is_sole:
            monitor.poll()
            current = monitor.record.repairs.current
            if current and current.stage != "draining":
                self._carry_out(monitor, current, is_sole)
            elif is_sole:
                self._decide(monitor)

    def _decide(self, monitor: HealthMonitor) -> None:
        repair, waits_for = self._choose(monitor) or (None, None)
        turn = self._inputs.turn
        turn = turn if turn and repair and turn.id == repair.id else None
        if repair and not waits_for and (repair.step == "test" or (turn and turn.stage == "acting")):
            with monitor.editing() as record:
                cases.begin(record, repair, time.time())
            self._carry_out(monitor, repair, is_sole=True)
            return
        draining = repair if turn and repair and _needs_drain(repair) else None
        if draining != monitor.record.repairs.current:
            with monitor.editing() as record:
                record.repairs.current = draining
        self._request = _request(repair, waits_for, is_draining=bool(draining))

    def _carry_out(self, monitor: HealthMonitor, repair: Repair, is_sole: bool) -> None:
        self._request, self._has_decided = _request(repair, None), True
        if is_sole:
            Procedure(monitor).run()
            self._request = None

    def _choose(self, monitor: HealthMonitor) -> tuple[Repair, str | None] | None:
        """Return the repair that is next, and what it waits for."""
        policy, turn = self._inputs.policy, self._inputs.turn
        ended = monitor.record.repairs.ended_order
        if turn and turn.is_ordered and not (ended and ended.id == turn.id):
            proposals = [replace(propose_reboot(monitor), id=turn.id, is_ordered=True)]
        else:
            proposals = [each for each in propose_all(monitor) if policy.allows(each.step)]
        users = users_of(monitor, self._inputs.given_to, time.time()) if proposals else {}

        def waiting(repair: Repair) -> tuple[Repair, str | None]:
            names = sorted({name for address in repair.affected for name in users.get(address, ())})
            return repair, listed(names) if names else None

        def rank(choice: tuple[Repair, str | None]) -> tuple[bool, ...]:
            repair, waits_for = choice
            is_quick = not waits_for and not _needs_drain(repair)
            return (
                bool(turn and turn.id == repair.id),
                is_quick,
                repair.step == "reboot",
                _needs_drain(repair),
            )

        return max(map(waiting, proposals), key=rank, default=None)


def _needs_drain(repair: Repair) -> bool:
    return repair.step == "reboot" or repair.affected != repair.cards


def _request(repair: Repair | None, waits_for: str | None, is_draining: bool = False) -> Request | None:
    if not repair or repair.step == "test":
        return None
    return Request(
        id=repair.id,
        step=repair.step,
        cards=tuple(repair.cards),
        needs_drain=_needs_drain(repair),
        is_draining=is_draining,
        waits_for=waits_for,
        has_begun=repair.stage != "draining",
    )
