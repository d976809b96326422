"""The probe's kernels under real compilers: PoCL runs those in OpenCL, and ptxas compiles those for CUDA."""

import shutil
import subprocess

import pytest

from gpuyard.health import burn_in, probe
from gpuyard.health.kernel_test import expected_digest

PROCESSORS = 2


def test_the_opencl_kernels_compute_what_is_expected(monkeypatch):
    opencl = probe.OpenCl()
    (handle,) = opencl.devices(PROCESSORS)
    device = probe.OpenClDevice(opencl, handle)
    assert not opencl.is_at(handle, "0000:17:00.0")
    monkeypatch.setattr(probe, "_MOST_SHARED_BYTES", 96 << 10)
    monkeypatch.setattr(probe, "_CHUNK_BYTES", 64 << 10)
    proof = probe.prove([device], "seed", with_memory=True)
    assert proof == {"digests": [expected_digest("seed")], "memory_bytes": 96 << 10}
    assert all(speed > 0 for speed in burn_in.load(device, 0).values())


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs the CUDA toolkit's ptxas")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_the_cuda_kernel_compiles(tmp_path, architecture):
    (tmp_path / "stir.ptx").write_text(probe.PTX)
    subprocess.run(
        ["ptxas", f"-arch={architecture}", "stir.ptx", "-o", "stir.cubin"], cwd=tmp_path, check=True
    )
    for kernel in ("stir", "pattern", "spin"):
        assert f".text.{kernel}".encode() in (tmp_path / "stir.cubin").read_bytes()
