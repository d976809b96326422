"""From samples to a job's figures, its advice, and the sums of `usage`."""

import json
import random
import time
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from gpuyard.batch.stats.advice import gpu_advice
from gpuyard.batch.stats.curve import MOST_POINTS, Curve
from gpuyard.batch.stats.record import AttemptRecord, GpuRecord
from gpuyard.batch.stats.recorder import Recorder
from gpuyard.batch.stats.totals import GpuTotals
from gpuyard.common.errors import NotFoundError, StorageError
from gpuyard.kube.load_report import LoadReport
from tests.batch.queue import with_queue
from tests.stats.queue import Sampled, every
from tests.support.fake_runner import service_of, someone

FORMATS = Path(__file__).parents[1] / "formats"


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(0.01, 3000), st.integers(0, 100)), min_size=1, max_size=40))
def test_a_curve_is_bounded_keeps_the_peak_and_has_no_gap_of_its_own(spans):
    curve, now = Curve(1, is_peak=True), 0
    for seconds, value in spans:
        curve.add(now, now := now + seconds, value)
    values = curve.to_json()["values"]
    assert now / curve.step_s - 2 <= len(values) <= MOST_POINTS
    assert None not in values
    assert max(values) == max(value for _, value in spans)


@pytest.mark.parametrize("count", [7, 240, 241, 1999])
def test_a_curves_points_are_the_means_of_their_samples(count):
    curve, samples = Curve(10), [number * 37 % 100 for number in range(count)]
    for number, value in enumerate(samples):
        curve.add(number * 10, number * 10 + 10, value)
    size = round(curve.step_s / 10)
    means = [fmean(samples[at : at + size]) for at in range(0, count, size)]
    assert curve.to_json()["values"] == approx(means, abs=0.01)


@with_queue
async def test_figures_are_weighted_by_time_and_what_is_not_read_is_null(queue):
    sampled = Sampled(queue)
    job = await sampled.start(105, gpus=2)
    sampled.feed(job, every(10, 60), (100, 1000, 360), (), cores=2, memory_mib=300)
    sampled.feed(job, every(70, 100), (0, 4000, 36), (), cores=1, memory_mib=200)
    stats = sampled.stats(job)
    read, unread = stats["gpus"]
    keys = ("mean_busy_percent", "peak_memory_mib", "energy_wh")
    assert [read[key] for key in keys] == approx([60, 4000, 6.4])
    assert [unread[key] for key in keys] == [None] * 3
    assert (stats["cpu_seconds"], stats["peak_memory_mib"]) == (160, 300)
    assert read["curves"]["busy_percent"] == {"step_s": 10, "values": [100] * 6 + [0] * 4}
    assert not any("never used" in line for line in stats["advice"])
    await queue.end(job, usage={"utime": 150, "stime": 20, "maxrss": 1024})
    # The last sample stands for the last five seconds too.
    for _ in range(2):
        stats = sampled.stats(job)
        assert (stats["gpus"][0]["energy_wh"], stats["cpu_seconds"]) == (approx(6.45, abs=0.03), 170)
        sampled.service.save()
    assert not queue.dispatcher.stats.live


@pytest.mark.both_stores
@with_queue
async def test_a_restart_leaves_a_gap_which_only_the_energy_counter_bridges(queue):
    sampled = Sampled(queue)
    job = await sampled.start(1000, gpus=2)
    for at in every(10, 100):
        sampled.feed(job, [at], (50, 1, 360, 7 + at * 360), (50, 1, 360))
    sampled.service.save(everything=True)
    queue.dispatcher.stats = Recorder(queue.dispatcher.store)
    sampled = Sampled(queue)
    # The old samples come again, as from an agent's last report.
    for at in (90, 100, 1000):
        sampled.feed(job, [at], (50, 1, 360, 7 + at * 360), (50, 1, 360))
    sampled.service.save()
    counted, uncounted = sampled.stats(job)["gpus"]
    assert (counted["energy_wh"], uncounted["energy_wh"], counted["measured_s"]) == approx((100, 11, 110))
    assert counted["curves"]["busy_percent"]["values"] == [50] * 10 + [None] * 89 + [50]
    (row,) = sampled.usage().values()
    figures = (row["measured_gpu_hours"] * 3600, row["used_gpu_hours"] * 3600, row["energy_wh"])
    assert figures == approx((220, 110, 111))


@with_queue
async def test_a_task_without_a_sample_stores_nothing_and_has_its_own_cpu_figures(queue):
    sampled, job = Sampled(queue), await queue.submit(gpus=1)
    await queue.end(job, usage={"utime": 0.25, "stime": 0.5, "maxrss": 2048})
    sampled.service.save(everything=True)
    assert not queue.dispatcher.store._execute("SELECT 1 FROM attempt_stats")
    stats = sampled.stats(job)
    assert (stats["cpu_seconds"], stats["peak_memory_mib"], stats["advice"]) == (0.75, 2, [])
    assert [gpu["energy_wh"] for gpu in stats["gpus"]] == [None]
    (row,) = sampled.usage().values()
    assert (row["used_gpu_hours"], row["energy_wh"]) == (None, None)
    with pytest.raises(NotFoundError, match="has no run 2; it has had 1"):
        sampled.stats(job, number=2)
    assert sampled.stats(await queue.submit(hold=True))["attempt"] is None


@with_queue
async def test_many_records_are_stored_in_turns_and_ended_ones_at_once(queue, monkeypatch):
    monkeypatch.setattr("gpuyard.batch.stats.recorder._MOST_SAVED_AT_ONCE", 2)
    sampled, stored = Sampled(queue), []
    for _ in range(5):
        sampled.feed(job := await sampled.start(10, gpus=1), [10], (50,))
    await queue.end(job)
    for _ in range(2):
        sampled.service.save()
        stored.append(
            sorted(row[0] for row in queue.dispatcher.store._execute("SELECT job FROM attempt_stats"))
        )
    assert stored == [[1, 2, 5], [1, 2, 3, 4, 5]]


@with_queue
async def test_other_users_get_the_summary_without_the_curves(queue):
    sampled = Sampled(queue)
    job = await sampled.start(20, gpus=1)
    sampled.feed(job, every(10, 20), (80, 1, 1), cores=1)
    seen = sampled.stats(job, service_of(queue.dispatcher, someone("other")).caller)
    assert seen["gpus"][0]["mean_busy_percent"] == 80
    assert "values" not in json.dumps(seen)
    assert "values" in json.dumps(sampled.stats(job))


@pytest.mark.both_stores
@with_queue
async def test_usage_divides_readings_between_periods_and_counts_plain_pods(queue):
    sampled = Sampled(queue)
    job = await sampled.start(5 * 3600, gpus=1)
    for at in range(0, 5 * 3600, 30):
        sampled.feed(job, every(at + 10, at + 30), (25, 1, 100))
    start, recorder = queue.attempt(job).allocation.start, queue.dispatcher.stats
    recorder.hold_outside({"web": 2}, start, start + 1800)
    recorder.count_outside("web", GpuTotals(start, start + 1800, 0, 3600, 900, 7200))
    for _ in ("unsaved", "stored"):
        for first_h, last_h in ((0, 5), (0.25, 0.5), (0.3, 4.9)):
            row = sampled.usage(start + first_h * 3600, start + last_h * 3600)[queue.attempt(job).job.owner]
            hours = last_h - first_h
            figures = (row["gpu_hours"], row["used_gpu_hours"], row["energy_wh"], row["entitled"])
            assert figures == approx((hours, hours / 4, hours * 100, 1), rel=0.001)
        pods = sampled.usage()["namespace:web"]
        keys = ("gpu_hours", "used_gpu_hours", "energy_wh", "gpus_now", "entitled")
        assert [pods[key] for key in keys] == approx([1, 0.25, 2, 2, 0])
        sampled.service.save(everything=True)
    assert not sampled.usage(time.time() - 9 * 3600, start - 1)


@pytest.mark.parametrize(
    ("ran_s", "times", "is_judged"),
    [(30, every(10, 30), True), (12, [2], False), (900, every(10, 300), False)],
)
@with_queue
async def test_a_gpu_is_called_unused_only_on_enough_readings(queue, ran_s, times, is_judged):
    sampled = Sampled(queue)
    job = await sampled.start(ran_s, gpus=1)
    sampled.feed(job, times, (0,))
    await queue.end(job)
    assert bool(sampled.stats(job)["advice"]) == is_judged


@pytest.mark.both_stores
@with_queue
async def test_any_period_gets_exactly_its_part_of_the_hourly_and_daily_sums(queue):
    recorder, draw, start = queue.dispatcher.stats, random.Random(1), 1_700_000_000
    for at in range(start, start + 120 * 3600, 1200):
        recorder.hold_outside({"web": 1}, at, at + 1200)
    recorder.save(everything=True)
    for _ in range(60):
        since, until = sorted(draw.uniform(start, start + 120 * 3600) for _ in range(2))
        assert recorder.totals(since, until)["", "namespace:web"].held_s == approx(until - since)


def test_version_1_of_a_record_and_of_a_report_opens_whole():
    record, report = ((FORMATS / f"{name}-1.json").read_text() for name in ("attempt-stats", "load-report"))
    assert json.loads(AttemptRecord.decode(record).encode()) == json.loads(record)
    (gpu,) = AttemptRecord.decode(record).hosts["gpu01"].gpus.values()
    assert gpu.curves["busy_percent"].to_json() == {"step_s": 10, "values": [80, None, 60]}
    assert json.loads(LoadReport.model_validate_json(report).model_dump_json()) == json.loads(report)


def test_a_newer_record_is_refused():
    with pytest.raises(StorageError, match="upgrade gpuyard"):
        AttemptRecord.decode('{"version": 2}')


def gpu(busy, peak_mib=None, model="A100", ids="10de:20b5", memory_mib=81920):
    measured = {} if busy is None else {"measured_s": 100, "busy_s": busy, "peak_busy_percent": busy}
    return GpuRecord("", "", 1, model, ids, None, memory_mib, peak_memory_mib=peak_mib, **measured)


@pytest.mark.parametrize(
    ("gpus", "cpu_part", "expected"),
    [
        ([gpu(95, 70000), gpu(0), gpu(0), gpu(0)], None, ["3 of 4 GPUs were never used; ask for 1"]),
        ([gpu(0, 500)], None, ["Its GPU was never used"]),
        ([gpu(None, 500), gpu(None)], None, []),
        ([gpu(40, 6000)], None, ["fits a 1g.10gb slice"]),
        ([gpu(40, 6000), gpu(None)], None, []),
        ([gpu(40, 9900)], None, ["fits a 1g.20gb slice"]),
        ([gpu(40, 6000, ids=None, memory_mib=40960)], None, ["fits a 1g.10gb slice"]),
        ([gpu(40, 3000, ids=None, memory_mib=40960)], None, ["fits a 1g.5gb slice"]),
        ([gpu(40, 60000)], None, []),
        ([gpu(99, 6000)], None, []),
        ([gpu(40, 3000, "T4", "10de:1eb8", 15360)], None, ["fits 0.25 of this card"]),
        ([gpu(12, 70000)], 0.95, ["busy only 12% of the time; its CPU slots were full"]),
    ],
)
def test_advice(gpus, cpu_part, expected):
    advice = list(gpu_advice(gpus, 25, cpu_part, has_fractions=True))
    assert len(advice) == len(expected), advice
    assert all(words in line for words, line in zip(expected, advice, strict=True)), advice
