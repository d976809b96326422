"""The alerting rules, evaluated by the real promtool."""

import re
import subprocess

import pytest
import yaml

from gpuyard.agent.metrics import GpuMetrics
from tests.agent.nodes import Node
from tests.support.machines import a100_box
from tests.support.requirements import require_tool
from tests.support.yard import gpuyard
from tests.tools.table import PROMTOOL

# For each alert, series that set it off, and the nearest that do not. Each has a value a minute, for 2 hours.
CASES = {
    "GpuFault": ({'gpuyard_gpu_fault{kind="Xid"}': 1}, {'gpuyard_gpu_fault{kind="Disabled"}': 1}),
    "GpuNeedsService": ({"gpuyard_gpus_needing_service": 1}, {"gpuyard_gpus_needing_service": 0}),
    "GpuHot": ({"gpuyard_gpu_temperature_celsius": 91}, {"gpuyard_gpu_temperature_celsius": 90}),
    "GpuReadingsStale": (
        {"gpuyard_reading_timestamp_seconds": 0},
        {"gpuyard_reading_timestamp_seconds": "0+60"},
    ),
    "GpuRepairStopped": ({"gpuyard_repair_breaker_open": 1}, {"gpuyard_repair_breaker_open": 0}),
    "GpuRepairStuck": ({"gpuyard_repair_turn_age_seconds": 1801}, {"gpuyard_repair_turn_age_seconds": 1800}),
    "ManyGpusUnavailable": (
        {'gpuyard_gpus{state="unavailable"}': 3, 'gpuyard_gpus{state="free"}': 5},
        {'gpuyard_gpus{state="unavailable"}': 2, 'gpuyard_gpus{state="free"}': 6},
    ),
    "GpusIdleWhileJobsWait": (
        {'gpuyard_idle_gpus{queue="a"}': 4, "gpuyard_longest_wait_seconds": 2000},
        {'gpuyard_idle_gpus{queue="a"}': 4, "gpuyard_longest_wait_seconds": 0},
    ),
    "JobWaitsLong": ({"gpuyard_longest_wait_seconds": 200_000}, {"gpuyard_longest_wait_seconds": 100_000}),
}


@pytest.fixture(scope="module")
def rules():
    return gpuyard("alerts").stdout


def case(series, firing):
    names = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{value}x120" if "+" in str(value) else f"{value}+0x120"}
            for name, value in series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "2h", "exp_samples": names}],
    }


def test_each_alert_fires_for_its_cause_and_for_nothing_less(rules, tmp_path):
    promtool = require_tool(PROMTOOL) / "usr/bin/promtool"
    assert set(re.findall(r"alert: (\w+)", rules)) == set(CASES)
    tests = [each for name, (bad, good) in CASES.items() for each in (case(bad, [name]), case(good, []))]
    (tmp_path / "rules.yml").write_text(rules)
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": tests}))
    for words in (["check", "rules", "rules.yml"], ["test", "rules", "tests.yml"]):
        result = subprocess.run([promtool, *words], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_name_only_metrics_that_are_served(rules, new_yard, tmp_path):
    yard = new_yard(box := a100_box(tmp_path / "box"))
    served = yard.out(f"gpuyard nodes && curl -s --unix-socket {yard.home.socket} http://x/metrics")
    agents = [each.name for each in GpuMetrics(Node(box).offer).collect()]
    assert set(re.findall(r"gpuyard_\w+", rules)) <= {*re.findall(r"# TYPE (\w+)", served), *agents}
