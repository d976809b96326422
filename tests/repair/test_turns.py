"""Who gets a turn, the circuit breaker, and the drain that goes with a reboot."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.repair.messages import Report, Request, Turn, Turns
from gpuyard.repair.turns import Fleet, Limits, NodeState, decide

LIMITS = Limits(at_once=2, breaker_percent=25, breaker_s=600)
EMPTY = NodeState(is_up=True, is_empty=True, drained_at=None)


def asking(step="reset", **fields):
    request = Request(**{"id": "a", "step": step, "cards": ("0",), "needs_drain": step == "reboot", **fields})
    return Report(gpus=8, request=request, incidents=("0",))


def fleet_of(size, **reports):
    return {f"n{number}": Report(gpus=8) for number in range(size)} | reports


def stages(fleet):
    return {node: turn.stage for node, turn in fleet.turns.items()}


@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from([None, "reset", "reboot"]), st.booleans(), st.booleans())
    )
)
def test_no_more_act_than_the_limit_allows_and_none_before_it_is_free(changes):
    fleet, reports, busy = Fleet(), fleet_of(100), {}

    def state_of(node):
        return NodeState(
            True, not busy.get(node), fleet.turns[node].drained_at if node in fleet.turns else None
        )

    for now, (number, step, is_held, is_busy) in enumerate(changes, 1):
        node = f"n{number}"
        busy[node] = is_busy
        fields = {"id": step, "is_draining": node in fleet.turns, "waits_for": "a pod" if is_held else None}
        reports[node] = asking(step, **fields) if step else Report(gpus=8)
        fleet = decide(fleet, reports, state_of, LIMITS, now)
        acting = [node for node, stage in stages(fleet).items() if stage == "acting"]
        assert len(acting) <= LIMITS.at_once
        for node in acting:
            request = reports[node].request
            assert not request.waits_for
            assert request.step == "reset" or (request.is_draining and not busy[node])


def test_a_node_that_never_comes_back_keeps_its_turn_until_it_leaves_the_cluster():
    reports = fleet_of(100, n0=asking(), n1=asking(), n2=asking())
    fleet = decide(Fleet(), reports, lambda _: EMPTY, LIMITS, 1000)
    states = {"n0": EMPTY._replace(is_up=False), "n1": EMPTY._replace(is_up=False), "n2": EMPTY}
    assert stages(decide(fleet, reports, states.get, LIMITS, 9999)) == {"n0": "acting", "n1": "acting"}
    del states["n0"]
    assert stages(decide(fleet, reports, states.get, LIMITS, 9999)) == {"n1": "acting", "n2": "acting"}


@pytest.mark.parametrize("state", [EMPTY._replace(is_up=False), EMPTY._replace(drained_at=5)])
def test_a_node_that_someone_has_cordoned_or_drained_is_not_rebooted(state):
    assert not decide(Fleet(), {"n0": asking("reboot")}, lambda _: state, LIMITS, 1000).turns


def test_a_cordoned_node_is_rebooted_if_a_manager_has_ordered_that():
    order = Turn(id="a", step="reboot", stage="draining", since=5, is_ordered=True, drained_at=5)
    reports, state = {"n0": asking("reboot", is_draining=True)}, NodeState(False, True, 5)
    assert stages(decide(Fleet(turns={"n0": order}), reports, lambda _: state, LIMITS, 1000)) == {
        "n0": "acting"
    }


@pytest.mark.parametrize(
    ("size", "faulty", "apart_s", "opens"),
    [(3, 2, 0, False), (3, 3, 0, True), (100, 24, 0, False), (100, 25, 0, True), (100, 50, 60, False)],
)
def test_the_breaker_opens_for_many_faults_at_once(size, faulty, apart_s, opens):
    fleet, reports = Fleet(), fleet_of(size)
    for number in range(faulty):
        reports[f"n{number}"] = asking()
        fleet = decide(fleet, reports, lambda _: EMPTY, LIMITS, 1000 + number * apart_s)
    assert bool(fleet.breaker) == opens


def test_an_open_breaker_lets_only_what_has_begun_go_on_and_only_a_person_closes_it():
    reports = fleet_of(4, n0=asking(), n1=asking(needs_drain=True))
    fleet = decide(Fleet(), reports, lambda _: EMPTY, LIMITS, 1000)
    assert stages(fleet) == {"n0": "acting", "n1": "draining"}
    reports["n2"] = asking()
    for now in (1001, 99999):
        fleet = decide(fleet, reports, lambda _: EMPTY, LIMITS, now)
        assert (stages(fleet), fleet.breaker[:16]) == ({"n0": "acting"}, "3 of 4 GPU nodes")
    fleet = decide(fleet.with_breaker_closed(), reports, lambda _: EMPTY, LIMITS, 1002)
    assert (fleet.breaker, len(fleet.turns)) == (None, 3)


@pytest.mark.parametrize(("name", "kind"), [("report", Report), ("turns", Turns), ("fleet", Fleet)])
def test_version_1_is_written_as_it_was_read_and_a_newer_one_is_not_taken(name, kind):
    sample = json.loads((Path(__file__).parents[1] / "formats/repair-1.json").read_text())[name]
    assert json.loads(kind.parse(json.dumps(sample)).model_dump_json()) == sample
    assert kind.parse(json.dumps(sample | {"version": 2})) is None
