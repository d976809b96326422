"""Injects a seeded series of faults under running jobs, and checks the invariants.

A fault waits only for its own target to be there again, so repairs, restarts and outages overlap.
The seed fixes the series and the jobs. Their timing is the machine's.
"""

import random
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from tests.soak.workload import Workload
from tests.support.waiting import until

RESET_XIDS, HARMLESS_XIDS = (48, 62, 95, 119, 120), (13, 31, 43)
_TOP_UP_S = 0.5
_PATIENCE_S = 240


class Outcome(NamedTuple):
    problems: list[str]
    faults: Counter
    endings: Counter
    jobs: int
    resets: int
    seconds: float


def plan(weights, count, dice):
    """Each kind comes at least once, if there are enough faults for that."""
    kinds = [*weights, *dice.choices(list(weights), list(weights.values()), k=max(0, count - len(weights)))]
    dice.shuffle(kinds)
    return kinds[:count]


class Soak:
    def __init__(self, site, seed):
        self._site, self._dice = site, random.Random(seed)
        self._workload = Workload(site, random.Random(f"jobs {seed}"))
        self._incurable, self._topped_up_at = set(), 0

    def run(self, count):
        site, faults = self._site, Counter()
        until(lambda: self._is_all_up() and not self._wrong_cards(), _PATIENCE_S)
        self._await(lambda: (site.shared / "started").read_text())
        began = time.monotonic()
        for kind in plan(site.weights, count, self._dice):
            faults[self._inject(kind)] += 1
        until(self._is_all_up, _PATIENCE_S)
        # What has not settled by then is reported below.
        with suppress(AssertionError):
            until(
                lambda: time.sleep(_TOP_UP_S) or not (self._workload.active() or self._wrong_cards()),
                _PATIENCE_S,
            )
        problems, endings = self._workload.review()
        problems += self._wrong_cards()
        for program in (*site.parts["server"], *site.parts.get("agent", ())):
            if "Traceback" in program.log.read_text():
                problems.append(f"{program.log} has a traceback")
        resets = sum(len(host.calls("--gpu-reset")) for host in site.hosts)
        jobs, seconds = len(self._workload.submitted), time.monotonic() - began
        return Outcome(problems, faults, endings, jobs, resets, seconds)

    def _is_all_up(self):
        return all(part.is_up() for parts in self._site.parts.values() for part in parts)

    def _await(self, condition):
        def check():
            if time.monotonic() > self._topped_up_at + _TOP_UP_S and self._site.parts["server"][0].is_up():
                self._workload.top_up()
                self._topped_up_at = time.monotonic()
            return condition() or time.sleep(0.1)

        return until(check, _PATIENCE_S)

    def _inject(self, kind):
        """Return the kind that it has come to."""
        dice = random.Random(self._dice.random())
        if parts := self._site.parts.get(kind):
            self._await((part := dice.choice(parts)).is_up)
            part.kill()
            return kind
        # Most faults meet a job, and a crash needs one.
        host, index = dice.choice(self._await(lambda: self._targets(must_be_busy=kind == "crash")))
        if dice.random() < 0.7 and (busy := self._targets(must_be_busy=True)):
            host, index = dice.choice(busy)
        if kind == "harmless":
            host.log(
                f"NVRM: Xid (PCI:{host.addresses[index][:-2]}): {dice.choice(HARMLESS_XIDS)}, pid=1, made up"
            )
            return kind
        if kind == "incurable" and any(host is other for other, _ in self._incurable):
            kind = "fatal"
        if kind == "incurable":
            self._incurable.add((host, index))
        if kind == "crash":
            self._workload.crash(host, index)
            time.sleep(dice.uniform(0, 0.3))
        cure = None if kind == "incurable" else "reset"
        host.fault(index, dice.choice(RESET_XIDS), cure, dice.choice(("flip", "stuck")))
        return kind

    def _targets(self, must_be_busy):
        """The cards in service. Half of each host's are spared, so that the jobs go on running."""
        usable = {host: host.in_service() for host in self._site.hosts}
        return [
            (host, each)
            for host, cards in usable.items()
            if 2 * len(cards) > len(host.cards)
            for each in cards
            if not must_be_busy or self._workload.is_busy(host, each)
        ]

    def _wrong_cards(self):
        """Compare the GPUs that the queue would hand out with those that work."""
        nodes, problems = self._site.yard.client.request("GET", "/v1/cluster")["nodes"], []
        offered = {node["name"]: sum(not gpu["problem"] for gpu in node["gpus"]) for node in nodes}
        for host in self._site.hosts:
            curable = [each for each in range(len(host.cards)) if (host, each) not in self._incurable]
            if (found := host.in_service()) != curable or offered.get(host.name) != len(curable):
                count = offered.get(host.name)
                problems.append(
                    f"{host.name} has {found} in service and offers {count}, in place of {curable}"
                )
        return problems
