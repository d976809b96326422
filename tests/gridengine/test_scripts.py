"""What is read from scripts, as sites write them and as people save them."""

import json
import subprocess
import sys
from unittest.mock import ANY

import pytest
from typer.testing import CliRunner

from gpuyard.cli.main import app
from gpuyard.client.gridengine import check_script, fields_of, read_directives, warnings_of
from gpuyard.common.errors import RefusedError
from gpuyard.common.units import parse_memory, parse_time
from gpuyard.dialects.gridengine.options import Options, UsageError
from gpuyard.jobs.patterns import name_matches
from tests.gridengine.transcripts import read_steps
from tests.support.command import slow_imports

HOUR = 3600
# Name (by default the file's), GPUs, slots, run time and tasks.
HEADERS = {
    "h01": ("job", 1, 1, HOUR, 1),
    "h03": ("sample", 0, 1, 5400, 1),
    "h04": (None, 1, 1, None, 1),
    "h06": (None, 1, 3, 24 * HOUR, 1),
    "h08": ("MyArrayJob", 0, 1, 1200, 4),
    "h09": (None, 0, 1, None, 3),
    "h11": ("job", 0, 343, None, 1),
    "h12": ("traj", 0, 901, None, 1),
    "h13": ("melt", 0, 160, 36 * HOUR, 1),
    "h15": (None, 1, 1, 36 * HOUR, 1),
    "h16": (None, 1, 8, None, 1),
    "h18": (None, 1, 8, None, 1),
    "h19": ("GPUJob", 1, 1, 3000, 1),
    "h20": ("running", 0, 1, None, 1),
    "h21": ("kmc", 0, 16, None, 1),
    "h23": ("worker", 1, 4, 24 * HOUR, 1),
    "h24": ("trans", 2, 16, 48 * HOUR, 1),
    "h27": (None, 0, 1, None, 1),
    "h28": (None, 0, 1, None, 1),
}
COMPARED = (
    "hard resource_list",
    "merge",
    "mail_options",
    "job_name",
    "std",
    "shell_list",
    "hard_queue",
    "reserve",
)


def dry_run(path):
    result = CliRunner().invoke(app, ["submit", "--dry-run", "--json", str(path)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_every_header_is_read_as_its_author_meant_however_it_is_saved(shared, tmp_path):
    scripts = sorted((shared / "grid-engine/headers").glob("*.sh"))
    assert [script.name[:3] for script in scripts] == list(HEADERS)
    for script in scripts:
        name, *rest = HEADERS[script.name[:3]]
        expected = dict(
            zip(("name", "gpus", "slots", "runtime_s", "tasks"), (name or script.name, *rest), strict=True)
        )
        (tmp_path / script.name).write_bytes(b"\xef\xbb\xbf" + script.read_bytes().replace(b"\n", b"\r\n"))
        assert dry_run(script) == dry_run(tmp_path / script.name) == expected | {"hosts": ANY}
    assert not (tmp_path / "home").exists()


def test_every_header_is_verified_as_by_grid_engine(shared, yard):
    folder = shared / "grid-engine/headers"
    # The one with a job class is for Univa, and 8.1.9 refuses it.
    for step in (step for path in folder.glob("*.verify.txt") if not (step := read_steps(path)[0]).status):
        ours = yard.out(step.command, cwd=folder)
        ours, theirs = (
            [line for line in text.splitlines() if line.startswith(COMPARED)] for text in (ours, step.stdout)
        )
        assert ours == theirs


def read(script):
    options = Options()
    read_directives(options, script)
    check_script(options, {"script": script, **fields_of(options)})
    return fields_of(options), warnings_of(options)


@pytest.mark.parametrize(
    ("lines", "fields"),
    [
        ("#$ -j y#comment\n#$\n#$-N a # don't", {"merge_output": True, "name": "a"}),
        ('#$ -o "/a b/#1.log"\t-e :err', {"stdout_path": "/a b/#1.log", "stderr_path": "err"}),
        ("##$ -N b\necho '#$ -N c'", {}),
        ("#$ -l a=1,b\n#$ -l 'a=2, c=x|y'", {"resources": {"b": "TRUE", "a": "2", "c": "x|y"}}),
        ("#$ -N a -l gpu=1 -clear -A b", {"account": "b"}),
        ("#$ -l a=1, b=2 -mods l_hard a 3", {"resources": {"b": "2", "a": "3"}}),
        ("#$ -pe mpi 4-", {"pe": "mpi", "slots": 4, "max_slots": 9999999}),
        ("#$ -pe smp* -6", {"pe": "smp*", "slots": 1, "max_slots": 6}),
        (
            "#$ -t 1,3,5 -hold_jid a,1 -hold_jid 2",
            {"tasks": "1-5:2", "after": ["a", "1", "2"], "allow_unknown_jobs": True},
        ),
    ],
)
def test_directives(lines, fields):
    assert read(lines) == (fields, [])


@pytest.mark.parametrize("line", ["-soft -q a.q", "-binding env linear:1", "-js 5", "-R n", "words"])
def test_what_is_accepted_and_has_no_effect_says_so(line):
    fields, (warning,) = read(f"#$ {line}")
    assert (fields, "no effect" in warning) == ({}, True)


@pytest.mark.parametrize(
    "line", ["-N", "-bogus", "-pe smp x", "-t a", "-t 1-5:0", "-p 2000", "-a 1", "-cwd x", "-m x"]
)
def test_a_bad_directive_is_refused(line):
    with pytest.raises(UsageError):
        read(f"#$ {line}")


def test_expressions_over_host_names():
    holding = ["c0[12]*|b*", "!b*&!c03", "!(b*|c03)", "c0[!2]", " c01 | (x&y) "]
    failing = ["b*", "!c*", "c01&c02", "(c01", "c01|", "c01)", "", "(" * 500 + "c01" + ")" * 500]
    assert [each for each in holding + failing if name_matches("c01", each)] == holding


def test_times_and_sizes():
    assert [parse_time(text, "t") for text in ("90", "1:2:3", "::5", "48::", "INFINITY")] == [
        90,
        3723,
        5,
        48 * HOUR,
        None,
    ]
    assert [parse_memory(text, "m") for text in ("5", "1.5g", "2G", "3K")] == [5, 15 * 10**8, 2 << 30, 3072]
    for parse, text in ((parse_time, "1:30"), (parse_time, "-1"), (parse_memory, "4GB"), (parse_memory, "")):
        with pytest.raises(RefusedError, match="write it as"):
            parse(text, "name")


def test_a_windows_script_runs_and_what_cant_is_refused_with_its_cause(yard):
    text = "#!/bin/sh\n#$ -cwd -o out\nif true; then\n  echo ran\nfi\n"
    (yard.folder / "windows.sh").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert yard.out("qsub -sync y windows.sh > /dev/null; cat out") == "ran\n"
    refused = {
        "UTF-16": text.encode("utf-16"),
        "CR alone": b"a\rb\r",
        "-b y": b"\x7fELF\0",
        "4 MiB": b"#" * (5 << 20),
    }
    for cause, data in refused.items():
        (yard.folder / "bad.sh").write_bytes(data)
        result = yard.sh("qsub bad.sh")
        assert (result.returncode, cause in result.stderr) == (14, True)


def test_a_script_keeps_bytes_that_are_not_utf8_and_its_own_interpreter(yard):
    (yard.folder / "latin.sh").write_bytes(b"#!/usr/bin/env sh\necho caf\xe9 $1\n")
    (yard.folder / "job.py").write_text(f"#!{sys.executable} -I\nimport sys; print(sys.flags.isolated)")
    (yard.folder / ".sge_request").write_text("# defaults\n-cwd -j y\n-o out -sync y\n")
    yard.out("qsub latin.sh 'a  b'; qsub job.py; echo 'echo $0' | qsub -S /bin/sh -o /dev/null")
    assert (yard.folder / "out").read_bytes() == b"caf\xe9 a b\n1\n"


@pytest.mark.parametrize("command", ["qsub", "qstat", "qdel"])
def test_the_commands_that_scripts_call_in_loops_import_little(command):
    program = f"import sys; before = {{*sys.modules}}; import gpuyard.gridengine.{command}"
    program += "; print(*{*sys.modules} - before)"
    modules = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    slow = {
        "typing",
        "dataclasses",
        "argparse",
        "http",
        "ssl",
        "subprocess",
        "difflib",
        "logging",
        "threading",
    }
    assert {name.partition(".")[0] for name in modules} <= (sys.stdlib_module_names | {"gpuyard"}) - slow


def test_a_usual_submission_needs_none_of_the_slow_modules(yard):
    yard.serve()
    (yard.folder / "job.sh").write_text("#!/bin/sh\n# A comment.\n#$ -cwd -l gpu=1,h_rt=60 -pe smp 1\ntrue\n")
    for words in ("job.sh", "-b y /bin/true"):
        assert not slow_imports(yard, "gridengine.qsub", f"-h {words}")


def test_qsub_leaves_no_output_behind_and_fails_if_that_cant_be_written(yard):
    assert yard.out("qsub -help | tail -1").startswith("Example: qsub")
    assert yard.out("qsub -help > /dev/full 2>&1 || echo failed") == "failed\n"
    assert yard.out("qsub -h -terse -b y true >&- 2>&-; qsub -h -terse -b y true") == "2\n"


def test_a_command_of_gpuyard_imports_no_other(yard):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import gpuyard.__main__"
    modules = yard.out(f"{sys.executable} -c '{program}' stop").split()
    assert {"gpuyard.cli.server", "gpuyard.cli.jobs", "gpuyard.cli.scan"} & {*modules} == {
        "gpuyard.cli.server"
    }
