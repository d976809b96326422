"""`make demo` and `make test` fetch only what is pinned, and leave the system alone."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.checkout import ROOT, call, commit_working_tree, make, without_outer_make
from tests.support.requirements import require_tool
from tests.tools import table
from tests.tools.prepare import prepare

CONDA_LOCKS = [
    ROOT / f"tests/tools/{name}.lock" for name in ("conda", "coredns", "older-kubernetes", "ranks")
]
PYTHON_LOCKS = sorted({*ROOT.glob("*.lock"), *ROOT.glob("tests/tools/*.lock")} - {*CONDA_LOCKS})


def pins(lock):
    lines = lock.read_text().replace("\\\n", "").splitlines()
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


@pytest.mark.parametrize("lock", PYTHON_LOCKS, ids=lambda lock: lock.name)
def test_a_python_lock_holds_only_versions_with_checksums(lock):
    pinned = re.compile(r"[\w.-]+==[\w.]+( ;[^-]*)?( +--hash=sha256:[0-9a-f]{64})+")
    assert pins(lock)
    assert [line for line in pins(lock) if not pinned.fullmatch(line)] == []


@pytest.mark.parametrize("lock", CONDA_LOCKS, ids=lambda lock: lock.name)
def test_so_does_condas(lock):
    pinned = re.compile(r"[\w.-]+==[\w.]+\[build=\w+,sha256=[0-9a-f]{64}]")
    assert pins(lock)
    assert [line for line in pins(lock) if not pinned.fullmatch(line)] == []


def test_the_tests_run_on_the_versions_that_the_image_gets():
    tested, shipped, building = (
        {line.split()[0] for line in pins(ROOT / f"requirements{kind}.lock")}
        for kind in ("-dev", "", "-build")
    )
    assert (shipped | building) - tested == set(), "run `make lock`"


def test_the_base_image_is_pinned():
    recipe = (ROOT / "Containerfile").read_text()
    assert set(re.findall(r"^FROM (\S+)", recipe, re.MULTILINE)) == {"${BASE}"}
    assert re.search(r"^ARG BASE=\S+@sha256:[0-9a-f]{64}$", recipe, re.MULTILINE)


@pytest.mark.parametrize(("ci", "installs"), [("true", True), ("", False), ("false", False)])
def test_only_ci_installs_system_packages(ci, installs):
    assert ("system_packages.py" in make(ROOT, "--dry-run", "test", f"CI={ci}")) == installs


def test_a_tool_whose_script_fails_is_filled_anew_and_then_never_again(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "CACHE", tmp_path / "cache")
    script, online = tmp_path / "fetch.sh", tmp_path / "online"
    script.write_text(f'mkdir "$1" && echo try >> "$1/tries" && cat {online}')
    tool = table.Tool("example", str(script))
    with pytest.raises(SystemExit, match="online: No such file"):
        prepare(tool)
    online.touch()
    folder = prepare(tool)
    online.unlink()
    assert (prepare(tool), (folder / "tries").read_text()) == (folder, "try\n")
    script.write_text("exit 1")
    assert not tool.stamp.exists()


@pytest.mark.parametrize(
    ("tool", "command", "says"),
    [
        (table.CONDA, "bin/helm version", "v4."),
        (table.LAB, "bin/containerd --version", " 1.7."),
        (table.LAB, "bin/containerd-2 --version", " 2."),
        (table.CLIENTS, "bin/snakemake --help", "--executor"),
    ],
    ids=["helm", "containerd", "containerd-2", "snakemake"],
)
def test_a_fetched_program_starts(tool, command, says):
    program, *arguments = command.split()
    assert says in call(require_tool(tool) / program, *arguments)


def test_the_earlier_release_runs_jobs_with_its_own_code(release, tmp_path):
    found = call(release / "python", "-c", "import gpuyard; print(gpuyard.__file__)", cwd=tmp_path)
    assert Path(found).is_relative_to(release.parent)
    assert call(release / "gpuyard", "demo", cwd=tmp_path, timeout=120).count("succeeded") == 5


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_both_commands_work_in_a_fresh_clone_with_an_empty_home(tmp_path):
    """`make test` sets up and lints in full. Of the tests it runs this file, which starts what it fetched."""
    clone, home = tmp_path / "clone", tmp_path / "empty"
    clone.mkdir()
    home.mkdir()
    commit_working_tree(clone)
    if not table.missing_history():
        call("git", "fetch", ROOT, "HEAD", cwd=clone)
    caches = ("XDG_", "MAMBA_", "CONDA_", "PIP_CACHE", "UV_CACHE", "GPUYARD_", "PYTEST_")
    environment = {name: value for name, value in without_outer_make().items() if not name.startswith(caches)}
    options = {"cwd": clone, "env": {**environment, "HOME": str(home), "CI": ""}}
    python = f"PYTHON={Path(sys.executable).resolve()}"

    demo = call("make", "demo", python, **options)
    assert demo.count("succeeded") == 5
    report = call("make", "test", python, f"PYTEST_ARGS={Path(__file__).relative_to(ROOT)}", **options)
    assert re.search(r"\d+ passed", report)
    prepared = {stamp.name for stamp in home.glob(".cache/gpuyard-tests/*.complete")}
    assert prepared == {tool.stamp.name for tool in table.FOR_MAKE_TEST if not tool.obstacle()}
