"""A cycle skips most waiting classes. That must save work, and must change no decision."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from gpuyard.jobs.types import TaskId
from gpuyard.scheduler import placement
from gpuyard.scheduler.availability import Unavailability
from gpuyard.scheduler.backlog import Backlog, Block
from gpuyard.scheduler.cluster import Cluster
from gpuyard.scheduler.cycle import Carryover, Cycle
from gpuyard.scheduler.nodes import Card, Node, Shape
from gpuyard.scheduler.policy import Ledger, Policy, Quota
from gpuyard.scheduler.schedule import Decision, schedule
from gpuyard.scheduler.windows import Window
from tests.scheduler.made_up import cluster_of, decide, job_class, occupy, started

QUOTAS = [
    Quota(gpus=5),
    Quota(per="all", gpus=9),
    Quota(per="all", gpus=7, slots=20),
    Quota(per="project", slots=14, jobs=6),
    Quota(users=("bob",), gpus=4, gpu_hours=0.5),
]


def schedule_plainly(backlog, cluster, policy, ledger, now, carryover):
    """Consider the task whose turn is lowest until no class is left, and place each reservation at once."""
    cycle, nominated_task = Cycle(backlog, cluster, policy, ledger, now, carryover), carryover.nominated_task
    remaining = {each: deque(tasks) for each, tasks in backlog.items()}

    def turn(each):
        return cycle.turn(each, remaining[each][0].job, remaining[each][0] == nominated_task)

    while remaining:
        first = min(remaining, key=turn)
        has_started = cycle.consider(remaining[first][0], first, turn(first))
        cycle.place_reservations()
        remaining[first].popleft()
        if not has_started or not remaining[first]:
            del remaining[first]
    return cycle


def random_cluster(dice):
    nodes = []
    for number in range(5):
        model, mib = dice.choice([("A100", 80_000), ("T4", 16_000)])
        cards = tuple(Card(str(at), "nvidia", model, memory_mib=mib) for at in range(4))
        fault = Unavailability(f"n{number}", "gpu_fault", "gpuyard", "Xid 79", ("0",))
        drain = Unavailability(f"n{number}", "drained", "root", "new fan")
        unavailable = dice.choice([(), (), (), (fault,), (drain,)])
        nodes.append(Node(f"n{number}", Shape(8, 1000, cards), unavailable))
    return Cluster(nodes, {"licence": 2})


def random_class(dice, users):
    kind = dice.choice(
        [
            {"gpus": 0, "slots": dice.randint(1, 9), "memory_mib": dice.randint(0, 900)},
            {"gpus": 1, "slots": dice.randint(1, 6), "memory_mib": dice.randint(0, 900)},
            {"gpus": 1, "slots": dice.randint(1, 6), "gpu_memory_mib": dice.randint(1, 40_000)},
            {"gpus": dice.choice([2, 4]), "slot_memory_mib": dice.randint(0, 300), "slots": 2},
            {"gpus": 1, "gpus_per_slot": True, "slots": dice.randint(1, 9), "multi_host": True},
            {"gpus": 2, "slots": dice.choice([2, 4, 6]), "multi_host": True, "slots_per_host": 2},
            {"gpus": 1, "slots": dice.randint(1, 3), "max_slots": dice.randint(4, 12), "multi_host": True},
            {"gpus": 1, "gpu_share": 400, "hosts": ("n1", "n2"), "memory_mib": dice.randint(0, 500)},
            {"gpus": 1, "counted": (("licence", 1),), "slots": dice.randint(1, 4)},
        ]
    )
    who = {
        "user": dice.choice(users),
        "priority": dice.choice([0] * 9 + [1]),
        "rerunnable": dice.random() < 0.5,
    }
    return job_class(runtime_s=dice.choice([None, 50, dice.randint(10, 300)]), **kind, **who)


@pytest.mark.parametrize("seed", range(22))
def test_decisions_are_those_of_considering_every_class_in_turn(seed):
    dice, ledger, tasks, seen = random.Random(seed), Ledger(), {}, Counter()
    cluster, backlog, carryover = random_cluster(dice), Backlog(tasks.__getitem__), Carryover()
    quotas = tuple(dice.sample(QUOTAS, dice.randint(0, 2)))
    policy = Policy(quotas=quotas, reservations=dice.choice([0, 1, 3, 16]), preempt=dice.random() < 0.3)
    policy = replace(policy, guess_margin=dice.choice([0.2, 2]), patience_s=dice.choice([60, 1000]))
    for _ in range(10 * (seed % 2)):
        ledger.run_times.learn(job_class(1, runtime_s=dice.choice([None, 1000])), 20)
        ledger.run_times.learn(job_class(1, "bob"), 5)
    users = ["alice", "bob", "carol"][: dice.randint(1, 3)]
    if seed >= 16:
        cluster.windows[1] = Window(1, frozenset({"n0", "n1"}), 100, 160)
        cluster.windows[2] = Window(2, frozenset({"n1", "n2", "n3"}), 170, 200, frozenset({"alice"}))
    for now in range(0, 240, 20):
        for job in range(len(tasks) + 1, len(tasks) + (8 if now else 50)):
            tasks[job] = [TaskId(job, number) for number in range(dice.choice([1, 1, 1, 3]))]
            is_repeat = backlog and dice.random() < 0.2
            backlog.add(dice.choice(list(backlog)) if is_repeat else random_class(dice, users), job)
        arguments = backlog, cluster, policy, ledger, now, carryover
        decision, plain_cycle = schedule(*arguments), schedule_plainly(*arguments)
        plain = Decision(plain_cycle)
        for name in ("starts", "evictions"):
            assert getattr(decision, name) == getattr(plain, name)
        assert set(filter(decision.is_pending, backlog)) == set(plain_cycle.pending)
        assert decision.reservations == plain.reservations[: len(decision.reservations)]
        carryover = decision.carryover
        assert carryover.nominated_task == plain.carryover.nominated_task
        for start in decision.starts:
            crossed = cluster.windows_against(start.scheduling_class.account, now, start.end)
            assert not any(grant.node in each.nodes for each in crossed for grant in start.grants)
            cluster.add(start)
            tasks[start.task.job].remove(start.task)
            if not tasks[start.task.job]:
                backlog.remove(start.scheduling_class, start.task.job)
        seen.update(starts=len(decision.starts), explained=sum(map(bool, map(decision.explain, backlog))))
        for each in list(cluster.by_end):
            if each.end <= now + 20 or each.task in decision.evictions or dice.random() < 0.3:
                cluster.remove(each.task)
                ledger.charge(each.scheduling_class.account, each.gpus * (now - each.start), 0, now)
                ledger.run_times.learn(each.scheduling_class, now - each.start)
    assert seen["starts"] > 5
    assert seen["explained"] > 100


def test_a_block_has_the_bounds_of_its_own_jobs_as_others_come_and_go():
    dice, backlog, slots = random.Random(1), Backlog(lambda job: [TaskId(job, 1)]), {}
    for size in dice.sample(range(1, 1000), 300):
        if (job := dice.randint(1, 70)) in slots:
            backlog.remove(job_class(slots=slots.pop(job)), job)
        else:
            backlog.add(job_class(slots=slots.setdefault(job, size)), job)
        for group in backlog.groups.values():
            blocks = [Block(group, group.jobs[0], group.jobs[-1])]
            while (block := blocks[-1]).first < block.last:
                blocks.append(dice.choice([block.without_first(), *block.halves()]))
            for block in dice.sample(blocks, len(blocks)):
                inside = [each for job, each in slots.items() if block.first <= job <= block.last]
                assert [size[0] for size in block.bounds()] == [min(inside), max(inside)]


def test_a_start_can_put_a_skipped_class_over_its_quota():
    """Job 3 then goes next under the quota, so job 4 must not take the last of it."""
    jobs = {
        1: job_class(2, "bob", slots=7),
        2: job_class(1, slots=2),
        3: job_class(2, "bob", slots=8),
        4: job_class(1, "carol"),
    }
    cluster, backlog = cluster_of(), Backlog(lambda job: [TaskId(job, 1)])
    occupy(cluster, 9, job_class(0, "dave", slots=2))
    for job, each in jobs.items():
        backlog.add(each, job)
    policy = Policy(quotas=(Quota(per="all", gpus=2),), reservations=0)
    decision = schedule(backlog, cluster, policy, Ledger(), 0)
    assert started(decision) == [2]
    assert decision.pending_reason(jobs[4])[:2] == ("quota", 3)


def test_skipped_classes_that_wait_for_gpus_keep_their_part_of_a_quota_on_jobs():
    cluster, quotas = cluster_of(), (Quota(gpus=1, jobs=4),)
    occupy(cluster, 9, job_class(1))
    waiting = [job_class(1, memory_mib=mib) for mib in (1, 2, 3)]
    assert started(decide(cluster, *waiting[:2], job_class(0), quotas=quotas)) == [3]
    assert started(decide(cluster, *waiting, job_class(0), quotas=quotas)) == []


@pytest.mark.parametrize(
    ("field", "users", "quotas"),
    [
        ("memory_mib", 1, ()),
        ("slot_memory_mib", 1, ()),
        ("gpu_memory_mib", 1, ()),
        ("slots", 1, ()),
        ("runtime_s", 1, ()),
        ("memory_mib", 3, ()),
        ("memory_mib", 3, (Quota(gpus=100),)),
        ("memory_mib", 3, (Quota(per="all", gpus=16),)),
        ("memory_mib", 3, (Quota(per="all", gpus=16, slots=5000, jobs=5000),)),
    ],
)
def test_the_work_of_a_cycle_hardly_grows_with_the_number_of_different_requests(
    monkeypatch, field, users, quotas
):
    tries, counts = [], placement._host_counts
    # Every placement, and every test for room, asks this about the cluster's counted resources.
    monkeypatch.setattr(placement, "_host_counts", lambda *arguments: tries.append(1) or counts(*arguments))

    def work(classes):
        cluster, backlog = cluster_of(4, slots=4000, memory_mib=4000), Backlog(lambda job: [TaskId(job, 1)])
        for job in range(15):
            occupy(cluster, 9000 + job, job_class(1, "dave", runtime_s=5000))
        # Each asks for less than the one before, so no failure proves anything about a later one.
        for job in range(classes):
            each = job_class(1, f"user{job % users}")
            backlog.add(each._replace(request=replace(each.request, **{field: 2000 - job})), job)
        tries.clear()
        assert started(schedule(backlog, cluster, Policy(quotas=quotas), Ledger(), 0)) == [0]
        return len(tries)

    assert work(1600) < 2 * work(50)
