"""gpuyard's image. The tests in lab and cluster run it."""

import re
import struct

import pytest
from packaging.markers import Marker

from gpuyard.bundle.oci import Image
from gpuyard.bundle.own_images import BASE_IMAGE, LOCK, OwnImages
from gpuyard.common.errors import GpuyardError
from tests.bundle.images import read_image
from tests.support.checkout import ROOT

SITE_PACKAGES = "opt/gpuyard/lib/python3.13/site-packages"
ELF_AARCH64 = 183


def on_nothing(name="nothing"):
    return OwnImages(name, lambda architecture: Image(architecture, [], {}))


def test_both_recipes_have_the_same_base_and_lock():
    assert f"ARG BASE={BASE_IMAGE}\n" in (ROOT / "Containerfile").read_text()
    assert LOCK.read_text() == (ROOT / "requirements.lock").read_text()


def test_no_locked_dependency_depends_on_the_machine_that_builds_the_image():
    """pip tests a marker against its own Python, whatever the target is."""
    for marker in map(Marker, re.findall(r"^\S+ ; (.*) \\$", LOCK.read_text(), re.MULTILINE)):
        machines = [
            {
                "python_full_version": f"3.{minor}.0",
                "python_version": f"3.{minor}",
                "platform_machine": machine,
            }
            for minor in range(11, 16)
            for machine in ("x86_64", "aarch64")
        ]
        assert len({marker.evaluate(each) for each in machines}) == 1, marker


def test_the_names_follow_the_base():
    first, same, other = on_nothing(), on_nothing(), on_nothing("newer")
    assert (first.gpuyard_name, first.job_name) == (same.gpuyard_name, same.job_name)
    assert not {first.gpuyard_name, first.job_name} & {other.gpuyard_name, other.job_name}


@pytest.mark.slow
def test_an_image_for_another_architecture_has_its_libraries(tmp_path):
    on_nothing().write_gpuyard_image(tmp_path / "image.tar", "aarch64")
    _, config, files = read_image(tmp_path / "image.tar")
    libraries = {name: data for name, data in files.items() if name.endswith(".so")}
    assert {struct.unpack_from("<H", data, 18)[0] for data in libraries.values()} == {ELF_AARCH64}
    assert any(name.startswith(f"{SITE_PACKAGES}/grpc/") and "cpython-313" in name for name in libraries)
    assert (config["architecture"], files["opt/gpuyard/LICENSE"]) == (
        "arm64",
        (ROOT / "LICENSE").read_bytes(),
    )


def test_a_failure_of_pip_is_named_and_leaves_no_image(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(
        GpuyardError, match=r"pip could not fetch .*: No matching distribution.*or use --bundle"
    ):
        on_nothing().write_gpuyard_image(tmp_path / "image.tar", "x86_64")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
