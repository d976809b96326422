"""Advance reservations in the scheduler."""

from gpuyard.scheduler.forecast import QueueState, expected_starts
from gpuyard.scheduler.policy import Ledger, Policy
from gpuyard.scheduler.windows import Window
from tests.scheduler.made_up import cluster_of, decide, job_class, occupy, started, waiting_tasks


def reserved(nodes=1, users=(), projects=()):
    """The first node is kept from 100 to 200."""
    cluster = cluster_of(nodes)
    cluster.windows[1] = Window(1, frozenset({"node0"}), 100, 200, frozenset(users), frozenset(projects))
    return cluster


def test_only_jobs_that_end_in_time_start_before_a_window():
    jobs = job_class(1), job_class(1, runtime_s=101), job_class(1, runtime_s=100)
    decision = decide(reserved(), *jobs)
    assert started(decision) == [3]
    assert decision.next_cycle_at == 200
    assert "would run into reservation 1 for maintenance" in decision.explain(jobs[0])
    assert started(decide(reserved(), *jobs, now=199)) == []
    assert started(decide(reserved(), *jobs, now=200)) == [1, 2, 3]


def test_a_long_job_goes_to_another_node():
    decision = decide(reserved(2), job_class(4), job_class(2))
    assert [each.grants[0].node for each in decision.starts] == ["node1"]
    assert "0 of 4 free (it would run into reservation 1" in decision.explain(job_class(2))


def test_its_users_and_projects_run_in_a_window():
    cluster = reserved(users=["bob"], projects=["course"])
    jobs = job_class(1), job_class(1, "bob"), job_class(1, "carol", "course")
    assert started(decide(cluster, *jobs, now=150)) == [2, 3]


def test_no_room_is_kept_before_a_window_for_a_job_that_could_not_end_by_then():
    cluster = reserved()
    occupy(cluster, 9, job_class(2, runtime_s=50))
    assert started(decide(cluster, job_class(4, runtime_s=60), job_class(2, runtime_s=90))) == [2]
    assert started(decide(cluster, job_class(4, runtime_s=50), job_class(2, runtime_s=90))) == []


def test_room_that_is_kept_for_an_unknown_start_is_given_up_in_time():
    cluster, jobs = reserved(), (job_class(4, runtime_s=60), job_class(2, runtime_s=30))
    occupy(cluster, 9, job_class(2))
    first = decide(cluster, *jobs)
    assert started(first) == []
    assert started(decide(cluster, *jobs, now=first.next_cycle_at)) == [2]


def test_the_forecast_looks_past_a_window():
    waiting = waiting_tasks({1: job_class(4, runtime_s=500), 2: job_class(4, runtime_s=500)})
    assert expected_starts(QueueState(waiting, reserved(), Policy(), Ledger(), 0)) == {1: 200, 2: 700}
