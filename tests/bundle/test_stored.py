"""Writing a bundle's file, and refusing one that is damaged or does not match."""

import gzip
import hashlib
import json
import subprocess
import tarfile

import pytest

from gpuyard.bundle.choose import choose_bundle
from gpuyard.bundle.contents import PROGRAMS
from gpuyard.bundle.stored import MANIFEST, open_bundle, write_bundle
from gpuyard.common.errors import GpuyardError
from gpuyard.spec.schema import ClusterSpec

SPEC = ClusterSpec(name="test", pools={})


@pytest.fixture
def file(from_upstream, tmp_path):
    write_bundle(tmp_path / "bundle.tar", from_upstream(), ["x86_64"], None)
    return tmp_path / "bundle.tar"


@pytest.fixture
def folder(file):
    (unpacked := file.with_name("unpacked")).mkdir()
    subprocess.run(["tar", "-xf", file, "-C", unpacked], check=True)
    return unpacked


def edit_manifest(folder, **changes):
    text = json.dumps(json.loads((folder / MANIFEST).read_text()) | changes).encode()
    (folder / MANIFEST).write_bytes(text)
    (folder / f"{MANIFEST}.sha256").write_text(hashlib.sha256(text).hexdigest())


def test_it_gives_upstreams_parts_however_it_was_carried(upstream, from_upstream, file, folder):
    source = from_upstream()
    upstream.close()
    repacked = file.with_name("again.tgz")
    subprocess.run(["tar", "-czf", repacked, "-C", folder, "."], check=True)
    for form in (file, folder, repacked):
        bundle = choose_bundle(SPEC, form, "1.34")
        assert (bundle.contents, bundle.packages) == (source.contents, None)
        for name in PROGRAMS:
            assert subprocess.check_output(bundle.program(name, "x86_64")) == f"{name} for amd64\n".encode()
        for name in bundle.contents.images:
            assert bundle.image(name, "x86_64").read_bytes() == source.image(name, "x86_64").read_bytes()


def test_one_wrong_bit_in_any_file_is_found_even_after_a_good_copy_was_used(file):
    open_bundle(file)
    good = file.read_bytes()
    with tarfile.open(file) as archive:
        members = archive.getmembers()
    for member in members[:4] + members[-2:]:
        place = member.offset_data + min(member.size // 2, 40)
        file.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        with pytest.raises(GpuyardError, match=r"is damaged: .* has the wrong checksum; copy it again"):
            open_bundle(file)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_copy_that_was_cut_short_is_refused(file, compress):
    whole = compress(file.read_bytes())
    for share in (0.01, 0.5, 0.9):
        file.write_bytes(whole[: int(len(whole) * share)])
        with pytest.raises(GpuyardError, match="is damaged"):
            open_bundle(file)


def test_what_is_no_bundle_is_refused(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "cluster.toml").write_text('name = "test"')
    subprocess.run(["tar", "-cf", "other.tar", "cluster.toml"], cwd=tmp_path, check=True)
    for name in ("empty", "cluster.toml", "other.tar", "."):
        with pytest.raises(GpuyardError, match="is not a bundle; make one with `gpuyard bundle`"):
            open_bundle(tmp_path / name)
    with pytest.raises(GpuyardError, match="No such file or directory; check the path"):
        open_bundle(tmp_path / "missing")


def test_a_bundle_that_does_not_match_is_refused(folder):
    with pytest.raises(GpuyardError, match=r"holds Kubernetes 1\.34\.\d+, and the cluster needs 1\.35"):
        choose_bundle(SPEC, folder, "1.35")
    with pytest.raises(GpuyardError, match="is for x86_64, and not for aarch64"):
        open_bundle(folder).fetch(["x86_64", "aarch64"], print)
    (folder / "x86_64/programs/runc").unlink()
    with pytest.raises(GpuyardError, match="x86_64/programs/runc is missing"):
        open_bundle(folder)
    for changes, words in (
        ({"gpuyard": "0.0.1"}, r"holds gpuyard 0\.0\.1, and this is"),
        ({"files": {"../cluster.toml": "0" * 64}}, "is damaged; copy it again"),
        ({"version": 2}, "is from a newer gpuyard"),
    ):
        edit_manifest(folder, **changes)
        with pytest.raises(GpuyardError, match=words):
            open_bundle(folder)


def test_a_failure_leaves_the_earlier_file(upstream, from_upstream, file):
    before = file.read_bytes()
    upstream.files.clear()
    with pytest.raises(GpuyardError, match="404"):
        write_bundle(file, from_upstream(), ["aarch64"], None)
    assert file.read_bytes() == before
