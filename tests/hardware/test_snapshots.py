import gzip
import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.common.errors import CaptureError
from gpuyard.hardware.snapshot.archive import write_archive
from gpuyard.hardware.source import scan
from tests.support.machines import FakeMachine, a100_box, three_vendor_box
from tests.support.requirements import require_program
from tests.support.yard import assert_refused, gpuyard

REPORT = (
    '<nvidia_smi_log><gpu id="00000000:01:00.0"><product_name>Tesla T4</product_name></gpu></nvidia_smi_log>'
)


@pytest.fixture
def box(tmp_path):
    return three_vendor_box(tmp_path / "box")


def tar(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, kind, content in members:
            member = tarfile.TarInfo(name)
            member.type = kind
            if kind == tarfile.REGTYPE:
                member.size = len(content)
            else:
                member.linkname = content
            archive.addfile(member, io.BytesIO(content.encode()))
    return buffer.getvalue()


WHOLE = tar(("nvidia-smi.xml", tarfile.REGTYPE, REPORT), ("etc/x", tarfile.REGTYPE, "x"))


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz", "s.tar.bz2", "s.tar.xz", "s"])
def test_a_snapshot_scans_as_its_machine_does_and_unpacks_with_tar(box, tmp_path, monkeypatch, name):
    require_program("bzip2", "xz")
    monkeypatch.setenv("GPUYARD_SNAPSHOT", str(box))
    result = gpuyard("snapshot", tmp_path / name)
    assert "simulated hardware" in result.stderr
    (tmp_path / "unpacked/host").mkdir(parents=True)
    subprocess.run(["tar", "-xf", tmp_path / name, "-C", tmp_path / "unpacked/host"], check=True)
    expected = scan(str(box)).inventory
    assert len(expected.gpus) == 6
    assert scan(str(tmp_path / name)).inventory == scan(str(tmp_path / "unpacked")).inventory == expected


def test_a_snapshot_holds_no_host_name_or_serial_number(tmp_path):
    machine = FakeMachine(tmp_path / "machine")
    machine.nvidia("0000:01:00.0", "1eb8", "Tesla T4", 15360)
    for path in ("etc/hostname", "proc/sys/kernel/hostname", "sys/class/dmi/id/product_serial"):
        machine.write(path, "SECRET")
    machine.write("sys/bus/pci/devices/0000:01:00.0/serial_number", "SECRET")
    machine.write(
        "proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Module  550.54.14  Build  (root@SECRET)"
    )
    machine.write("nvidia-smi-topo.txt", "me@SECRET:~$ nvidia-smi topo -m\nGPU0 CPU Affinity\nGPU0 X 0-3")
    saved = write_archive(scan(str(machine.root)).snapshot, "s.tar")
    assert b"550.54.14" in saved
    assert b"SECRET" not in saved
    assert b"SERIAL" not in saved
    with tarfile.open(fileobj=io.BytesIO(saved)) as archive:
        assert {(member.uname, member.gname) for member in archive} == {("", "")}


def test_snapshot_replaces_only_a_snapshot_unless_forced(tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text("precious")
    assert_refused(gpuyard("snapshot", file), "--force")
    assert file.read_text() == "precious"
    assert gpuyard("snapshot", file, "--force").returncode == gpuyard("snapshot", file).returncode == 0
    assert_refused(gpuyard("snapshot", tmp_path / "missing/s.tar"), "can't write")


def test_format_1_keeps_opening():
    folder = Path(__file__).parent.parent / "formats"
    expected = json.loads((folder / "snapshot-1.json").read_text())["gpus"]
    found = scan(str(folder / "snapshot-1.tar.gz")).inventory.to_json()["gpus"]
    assert [{key: gpu[key] for key in expected[0]} for gpu in found] == expected


def test_standard_input_is_a_source():
    assert json.loads(gpuyard("scan", "-", "--json", input=REPORT).stdout)["gpus"][0]["model"] == "T4"


BAD_FILES = {
    "empty": (b"", "empty"),
    "blank": (b"\xef\xbb\xbf \r\n", "empty"),
    "binary": (b"\x7fELF\x02\x01" + bytes(range(256)), "binary"),
    "cut report": (REPORT[:70].encode(), "cut off"),
    "broken report": (REPORT.replace("</gpu>", "").encode(), "broken in line 1"),
    "two reports": (REPORT.encode() * 2, "several"),
    "entity": (
        b'<!DOCTYPE a [<!ENTITY x SYSTEM "secret">]>' + REPORT.replace("T4", "&x;").encode(),
        "broken",
    ),
    "cut matrix": (b"\tGPU0\tGPU1\nGPU0\t X \tNV2\n", "one row for each GPU"),
    "cut gzip": (gzip.compress(WHOLE)[:-30], "cut off"),
    "cut in a member": (WHOLE[:600], "cut off"),
    "cut between members": (WHOLE[:1024], "cut off"),
    "other archive": (tar(("photos/a", tarfile.REGTYPE, "x"), ("b", tarfile.REGTYPE, "x")), "holds no sys/"),
    "newer format": (tar(("gpuyard-snapshot-version", tarfile.REGTYPE, "2")), "upgrade gpuyard"),
    "parent path": (tar(("../escaped", tarfile.REGTYPE, "x")), "outside"),
    "absolute path": (tar(("/escaped", tarfile.REGTYPE, "x")), "outside"),
    "relative link": (tar(("nvidia-smi.xml", tarfile.SYMTYPE, "../secret")), "outside"),
    "absolute link": (tar(("sys", tarfile.SYMTYPE, "/sys")), "outside"),
    "hard link": (tar(("nvidia-smi.xml", tarfile.LNKTYPE, "../secret")), "outside"),
    "chain of links": (tar(("sys/a", tarfile.SYMTYPE, ".."), ("sys/b", tarfile.SYMTYPE, "a/..")), "outside"),
    "circle": (tar(("sys", tarfile.SYMTYPE, "sys")), "circle"),
    "newline in a path": (tar(("../a\nb", tarfile.REGTYPE, "x")), r"a\nb"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_input_gets_one_line_and_touches_nothing(tmp_path, kind):
    content, words = BAD_FILES[kind]
    (tmp_path / "secret").write_text(REPORT)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/input").write_bytes(content)
    assert_refused(gpuyard("scan", "input", "--json", cwd=tmp_path / "work"), "input: ", words)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["input", "secret", "work"]


def test_oversized_input_is_refused(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 36)
    assert_refused(gpuyard("scan", tmp_path / "huge"), "16 MiB")
    (tmp_path / "bomb").write_bytes(gzip.compress(bytes(1 << 24)) * 500)
    assert_refused(gpuyard("scan", tmp_path / "bomb"), "64 MiB")
    (tmp_path / "lines").write_bytes(b"x\n" * 600_000)
    assert_refused(gpuyard("scan", tmp_path / "lines"), "500000 lines")


def test_links_cant_make_a_small_archive_endless(tmp_path):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    members = [
        (f"{nodes}/{number}", tarfile.SYMTYPE, "/".join([".."] * 6) + "/loop") for number in range(500)
    ]
    members += [(f"loop/io_links/{number}", tarfile.SYMTYPE, "..") for number in range(500)]
    (tmp_path / "input").write_bytes(tar(*members, ("loop/properties", tarfile.REGTYPE, "")))
    with pytest.raises(CaptureError, match="200000 entries"):
        scan(str(tmp_path / "input"))


def test_a_missing_source_is_refused(tmp_path, monkeypatch):
    assert_refused(gpuyard("scan", tmp_path / "missing"), "No such file")
    monkeypatch.setenv("GPUYARD_SNAPSHOT", str(tmp_path / "missing"))
    assert_refused(gpuyard("scan"), "No such file")


@pytest.mark.parametrize("entry", ["nvidia-smi.xml", "sys/bus", "dev/nvidia0"])
def test_a_folders_links_are_not_followed_outside(box, tmp_path, entry):
    shutil.move(box / entry, tmp_path / "outside")
    (box / entry).symlink_to(tmp_path / "outside")
    with pytest.raises(CaptureError, match="outside"):
        scan(str(box))


def test_a_folder_whose_links_were_checked_out_as_files_scans_the_same(box):
    before = gpuyard("scan", box, "--json").stdout
    links = [path for path in box.rglob("*") if path.is_symlink()]
    for path in links:
        target = os.readlink(path)
        path.unlink()
        path.write_text(target)
    assert links
    assert gpuyard("scan", box, "--json").stdout == before


def test_a_folder_may_link_into_itself_by_absolute_path_and_hold_a_fifo(box):
    expected = scan(str(box)).inventory
    for link in (box / "sys/bus/pci/devices").iterdir():
        target = link.resolve()
        link.unlink()
        link.symlink_to(target)
    os.mkfifo(box / "nvidia-smi-topo.txt")
    assert scan(str(box)).inventory == expected


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    box = a100_box(folder / "box")
    lspci = (
        b"00:01.0 PCI bridge: PLX\n\tBus: primary=00, secondary=41, subordinate=41\n"
        b"41:00.0 3D controller [0302]: NVIDIA Corporation GA102GL [A10] [10de:2236] (rev a1)\n"
        b"\tNUMA node: 1\n"
        b"\tInitial VFs: 32, Total VFs: 32, Number of VFs: 2\n\tVF offset: 4, stride: 1\n"
        b'41:00.4 "0302" "10de" "2236" -ra1 "10de" "0000"\n'
    )
    texts = [(box / name).read_bytes() for name in ("nvidia-smi.xml", "nvidia-smi-topo.txt")]
    archive = write_archive(scan(str(three_vendor_box(folder / "other"))).snapshot, "s.tar")
    return folder / "input", [lspci, *texts, WHOLE, archive]


@settings(max_examples=400)
@given(st.data())
def test_damaged_input_is_read_or_refused_but_never_crashes(samples, data):
    file, originals = samples
    content = bytearray(data.draw(st.sampled_from(originals)))
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.integers(0, len(content)))
        patch = data.draw(st.binary(max_size=3) | st.text('0af:.[]"<>/ \n', max_size=6).map(str.encode))
        content[start : start + data.draw(st.sampled_from([0, len(patch), 20]))] = patch
    file.write_bytes(content)
    try:
        outcome = json.dumps(scan(str(file)).inventory.to_json())
    except CaptureError as error:
        outcome = str(error)
    assert outcome.startswith(('{"version": 1', str(file)))
