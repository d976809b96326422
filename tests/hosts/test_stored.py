"""What hosts and users have stored, and the shell that reads and writes it."""

import json
import re
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.common.text import redacted
from gpuyard.hosts.apply.step_scripts import step_script
from gpuyard.hosts.journal import FUNCTIONS, VERSION, StepRecord
from gpuyard.hosts.plan.steps import FileChange, Step
from gpuyard.hosts.plan.undo import undo_planner
from gpuyard.hosts.scripts import boot_script, step_library, survey_library, with_base
from gpuyard.hosts.vgpu.state import parse_state
from gpuyard.solvers.known_good import load_records
from tests.support.requirements import require_tool
from tests.support.surveys import refusal
from tests.tools.table import CONDA

FORMATS = Path(__file__).parents[1] / "formats"
SCRIPTS = files("gpuyard.hosts.scripts")
ENTRY = "var/lib/gpuyard/journal/000001/step.json"


def test_version_1_files_open():
    assert [(each.gpu, each.module, each.rocm) for each in load_records(FORMATS / "known-good-1.toml")] == [
        ("H100", "open", None),
        ("MI300X", None, "6.4.4"),
    ]
    state = parse_state((FORMATS / "vgpus-1.json").read_text(), "sample")
    assert (state.types[0].id, [each.parent for each in state.vgpus]) == (
        "nvidia-233",
        ["0000:17:00.0", "0000:18:00.4"],
    )


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_journal_reads_as_the_newest_and_can_be_undone(surveyed, version):
    host = surveyed().with_driver()
    host.write(ENTRY, (FORMATS / f"journal-{version}.json").read_text())
    (entry,) = host.facts().journal
    newest = json.loads((FORMATS / f"journal-{VERSION}.json").read_text())
    later = "select-stream restore-packages boot-kernel "
    later += "reset-node remove-pod-network remove-images remove-etcd-backups"
    unknown = later.split() if version == 1 else ()
    for when in ("before", "after"):
        newest["undo"][when] = [each for each in newest["undo"][when] if each["name"] not in unknown]
    assert entry.record.model_dump(mode="json") == newest
    (step,) = undo_planner(host.facts(), everything=False)(host.facts()).steps
    functions = {function for name, function in FUNCTIONS.items() if name not in unknown}
    assert {call[0] for call in step.calls} == functions <= functions_in(step_library())
    assert step.needs_reboot
    assert "undo --all" in refusal(host.plan())


@pytest.mark.parametrize(
    ("version", "old", "new", "words"),
    [
        (2, '"version": 2', '"version": 3', "newer gpuyard"),
        (2, "remove-file", "remove_file", "is damaged"),
        (1, "disable_unit", "reboot", "is damaged"),
        (1, '"undo"', '"undo', "is damaged"),
    ],
)
def test_a_newer_or_damaged_journal_is_refused(surveyed, version, old, new, words):
    host = surveyed().with_driver()
    host.write(ENTRY, (FORMATS / f"journal-{version}.json").read_text().replace(old, new))
    assert words in refusal(host.plan())


def functions_in(script):
    return set(re.findall(r"(?m)^(\w+)\(\)", script))


def test_apt_and_dnf_have_the_same_functions():
    apt, dnf = (functions_in((SCRIPTS / f"{name}.sh").read_text()) for name in ("apt", "dnf"))
    assert apt - {"apt_get"} == dnf - {"select_stream", "is_offered", "add_epel", "add_build_repositories"}


def test_dnfs_package_list_marks_what_is_locked(tmp_path):
    (tmp_path / "locks").write_text("\n# Added lock on Mon\nnvidia-driver-cuda-3:580.95.05-1.el9.*\n")
    library = (SCRIPTS / "dnf.sh").read_text().replace("/etc/dnf/plugins/versionlock.list", "locks")
    rpm = "rpm() { echo nvidia-driver 580.95.05-1.el9; echo nvidia-driver-cuda 580.95.05-1.el9; }"
    script = f"set -eu\n{library}{rpm}\nlist_packages; rm locks; list_packages"
    lines = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).splitlines()
    assert [line.split()[2:] for line in lines] == [[], ["held"], [], []]


def test_a_failed_steps_output_is_shown_without_its_colours(tmp_path):
    (tmp_path / "log").write_text("\x1b[0;37mCGROUPS_IO\x1b[0m: [missing]\a\r\n")
    shown = subprocess.check_output(["sh"], input=f"{step_library()}last_lines log", cwd=tmp_path, text=True)
    assert shown == "CGROUPS_IO: [missing]\n"


def test_shellcheck_finds_nothing():
    shellcheck = require_tool(CONDA) / "bin/shellcheck"
    for script in (
        step_library(),
        *(
            with_base(f"formation/{name}")
            for name in ("machine", "programs/pod-network", "programs/control-plane")
        ),
        survey_library(),
        boot_script([("vfio_bind", "a", "b"), ("nvidia_cdi",), ("mig_set", "a", "Disabled")]),
    ):
        result = subprocess.run(
            [shellcheck, "--shell=sh", "--exclude=SC2317", "-"],
            input=script,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout


WORDS = st.text(st.sampled_from("a '\"`$\\;\n(){}*#!-é") | st.characters(min_codepoint=1, codec="utf-8"))


@given(st.lists(WORDS, min_size=1, max_size=3), st.binary(max_size=40))
def test_a_steps_words_and_files_reach_the_host_unchanged(words, content):
    change = FileChange("/file", None, content.decode(errors="surrogateescape"))
    step = Step("key", words[0], "", (change,), (("printf", "%s\\0", *words),))
    script = step_script(step, StepRecord(key="key", title=words[0], use="vgpu", settings=""))
    # Only the functions that would write to this machine are replaced.
    harmless = 'begin_step() { :; }; end_step() { :; }; put_file() { printf %s "$4" | base64 -d; }; step'
    definitions, _, last = script.rstrip().rpartition("\n")
    assert last == "locked step on_failure"
    script = f"{definitions}\n{harmless}"
    output = subprocess.run(["sh", "-c", 'eval "$(cat)"'], input=script.encode(), capture_output=True).stdout
    assert output == content + "".join(f"{word}\0" for word in words).encode()


def test_credentials_in_urls_are_hidden():
    text = "from https://me:p@ss/w@host/a.run?sig=abc, http://host/b and 'file:///c'"
    assert redacted(text) == "from https://***@host/a.run?*** http://host/b and 'file:///c'"
