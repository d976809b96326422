"""What must hold for any queue, checked on replays with a virtual clock."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.jobs.task_ranges import TaskNumbers, TaskSet, numbers_in
from gpuyard.jobs.types import WHOLE
from gpuyard.scheduler.nodes import GLOBAL
from gpuyard.scheduler.policy import HOUR_S, Ledger, Policy, Quota
from gpuyard.scheduler.schedule import check_feasible
from tests.scheduler.made_up import Work, cluster_of, job_class, replay

NODES, GPUS, SLOTS, MEMORY_MIB, LICENCES = 3, 4, 8, 1000, 2
SEEDS = range(8)


def random_work(seed, users=("alice", "bob", "carol"), all_timed=False, priorities=(0, 0, -1)):
    dice, work = random.Random(seed), []
    for _ in range(30):
        kind = dice.choice(
            [
                {"gpus": dice.randint(0, GPUS), "slots": dice.randint(1, 4)},
                {"gpus": 1, "gpu_share": dice.choice([250, 600])},
                {"gpus": dice.randint(0, GPUS), "slots": dice.randint(6, 20), "multi_host": True},
                {"gpus": 2, "slots": dice.choice([4, 6]), "multi_host": True, "slots_per_host": 2},
                {"slots": 2, "max_slots": 6, "slot_memory_mib": 200},
                {"gpus": 1, "counted": (("licence", dice.randint(1, LICENCES)),), "memory_mib": 600},
            ]
        )
        runtime_s = dice.choice([10, 50, 200] if all_timed else [10, 50, 200, None])
        who = {
            "user": dice.choice(users),
            "priority": dice.choice(priorities),
            "rerunnable": dice.random() < 0.5,
        }
        duration = (runtime_s or 100) * dice.choice([0.3, 1])
        work.append(Work(job_class(runtime_s=runtime_s, **kind, **who), dice.randint(0, 300), duration))
    return sorted(work, key=lambda each: each.arrival)


def new_cluster():
    return cluster_of(NODES, {"licence": LICENCES})


@pytest.mark.parametrize("preempt", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_held_twice_no_gang_is_half_started_and_every_job_runs(seed, preempt):
    cluster, work, ran = new_cluster(), random_work(seed), set()
    for _, decision in replay(cluster, work, Policy(preempt=preempt)):
        held = Counter()
        for grant in (grant for each in cluster.by_end for grant in each.grants):
            held.update({(grant.node, card): grant.share / WHOLE for card in grant.cards})
            held.update(
                {
                    (grant.node, "slots"): grant.slots / SLOTS,
                    (grant.node, "mib"): grant.memory_mib / MEMORY_MIB,
                }
            )
            held.update({name: count / LICENCES for name, count in grant.counted})
        assert max(held.values(), default=0) <= 1 + 1e-9
        for start in decision.starts:
            request, hosts = (
                start.scheduling_class.request,
                [grant for grant in start.grants if grant.node != GLOBAL],
            )
            assert request.slots <= start.slots <= (request.max_slots or request.slots)
            assert {len(set(grant.cards)) for grant in hosts} == {request.gpus}
            assert len({grant.node for grant in hosts}) == len(hosts) <= (NODES if request.multi_host else 1)
            assert all(grant.slots == (request.slots_per_host or grant.slots) for grant in hosts)
            ran.add(start.task.job)
        for (victim, _), job in decision.evictions.items():
            assert work[victim - 1].scheduling_class.rerunnable
            assert work[victim - 1].scheduling_class.priority < work[job - 1].scheduling_class.priority
    assert len(ran) == len(work)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_quota_or_budget_is_exceeded(seed):
    budget = Quota(users=("bob",), gpu_hours=0.3)
    policy = Policy(quotas=(Quota(gpus=6, slots=14), Quota(per="all", jobs=4), budget))
    cluster, ledger, ran = new_cluster(), Ledger(), set()
    work = [each for each in random_work(seed) if not check_feasible(each.scheduling_class, cluster, policy)]
    for _, decision in replay(cluster, work, policy, ledger):
        assert len(cluster.by_end) <= 4
        for user in ("alice", "bob", "carol"):
            own = [each for each in cluster.by_end if each.scheduling_class.account.user == user]
            assert sum(each.gpus for each in own) <= 6 + 1e-9
            assert sum(each.slots for each in own) <= 14
        ran |= {start.task.job for start in decision.starts}
    spent = sum(sum(days.values()) for account, days in ledger.gpu_s_by_day.items() if account.user == "bob")
    assert spent <= budget.gpu_hours * HOUR_S + 1e-3
    assert ran >= {job for job, each in enumerate(work, 1) if each.scheduling_class.account.user != "bob"}


def test_backfill_never_delays_a_reservation():
    passed = 0
    for seed in SEEDS:
        promised, starts = {}, {}
        work = random_work(seed, users=("alice",), all_timed=seed % 2, priorities=(0,))
        for now, decision in replay(new_cluster(), work, Policy()):
            starts |= {start.task.job: now for start in decision.starts}
            for first in decision.reservations[:1]:
                promised[first.task.job] = min(first.start, promised.get(first.task.job, math.inf))
                passed += sum(start.task > first.task for start in decision.starts)
        assert [job for job, time in promised.items() if starts[job] > time] == []
    assert passed > 20


@pytest.mark.parametrize("seed", range(2))
def test_shares_converge_down_the_tree(seed):
    dice, used = random.Random(seed), Counter()
    members = [("vision", "alice"), ("vision", "bob"), ("speech", "carol")]
    policy = Policy(project_shares={"vision": 3}, user_shares={("vision", "alice"): 2}, slot_weight=0)
    work = [
        Work(job_class(gpus, user, project), 0, dice.uniform(0.5, 1.5) * HOUR_S)
        for (project, user), gpus in zip(members, (1, 2, 1), strict=True)
        for _ in range(300)
    ]
    for now, decision in replay(cluster_of(2), work, policy, Ledger(half_life_s=24 * HOUR_S)):
        if now > 60 * HOUR_S:
            break
        for start in decision.starts:
            used[start.scheduling_class.account.user] += start.gpus * work[start.task.job - 1].duration
    parts = [used[user] / used.total() for _, user in members]
    assert parts == pytest.approx([0.5, 0.25, 0.25], abs=0.03)


positions = st.sets(st.integers(0, 30))


@settings(max_examples=200)
@given(
    positions,
    positions,
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(0, 40),
    st.integers(0, 60),
    st.integers(1, 4),
)
def test_sets_of_tasks_behave_as_sets(first, second, start, step, low, span, stride):
    a, b, tasks = TaskSet.of(first), TaskSet.of(second), TaskNumbers([range(start, start + 31 * step, step)])
    for result, expected in ((a | b, first | second), (a & b, first & second), (a - b, first - second)):
        assert (result.spans, len(result)) == (TaskSet.of(expected).spans, len(expected))
    assert {at for at in range(-1, 33) if at in a} == first
    if first:
        assert list(numbers_in(a.format(tasks))) == [tasks[at] for at in sorted(first)]
    wanted = range(low, low + span + 1, stride)
    assert [tasks[at] for at in TaskSet.within(tasks, [wanted])] == [task for task in tasks if task in wanted]
