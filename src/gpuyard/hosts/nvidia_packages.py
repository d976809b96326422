"""The names of NVIDIA's packages on each system."""

from gpuyard.catalog.systems import Source, System
from gpuyard.hosts.journal import Call
from gpuyard.solvers.nvidia import Module

_UNSUFFIXED_DRIVER_FROM = 590
_UNSUFFIXED_FABRIC_FROM = 580

# For apt's preferences. Of these, only the driver's own packages have versions that the pin can match.
DRIVER_GLOBS = "*nvidia* *cuda* libnvcuvid* libnvoptix* libxnvctrl* libnvsdm*"


def driver_calls(
    system: System, source: Source, branch: int, module: Module, series: str, signed_for: str | None
) -> list[Call]:
    """`series` is the branch or a release. `signed_for` is the kernel whose prebuilt module is wanted."""
    is_open = module == "open"
    if not system.uses_apt:
        names = ["nvidia-driver-cuda", f"kmod-nvidia-{'open' if is_open else 'latest'}-dkms"]
        pattern = series if series.count(".") == 2 else f"{series}.*"
        stream = (
            [("select_stream", f"{branch}-{'open' if is_open else 'dkms'}")] if system.version != "10" else []
        )
        return [*stream, ("install_packages", *(f"{name}-{pattern}" for name in names))]
    if source == "vendor":
        suffix = f"-{branch}" if branch < _UNSUFFIXED_DRIVER_FROM else ""
        names = [f"{'nvidia-open' if is_open else 'cuda-drivers'}{suffix}"]
    elif system.id == "ubuntu":
        flavour = f"{branch}-server{'-open' * is_open}"
        names = [f"nvidia-utils-{branch}-server"]
        if signed_for:
            names += [f"nvidia-headless-no-dkms-{flavour}", f"linux-modules-nvidia-{flavour}-{signed_for}"]
        else:
            names.append(f"nvidia-headless-{flavour}")
    elif branch == 470:
        names = ["nvidia-tesla-470-kernel-dkms", "nvidia-tesla-470-smi", "libnvidia-tesla-470-cuda1"]
    else:
        names = [f"nvidia-{'open-' * is_open}kernel-dkms", "nvidia-smi", "libcuda1"]
    return [("install_packages", *names)]


def fabric_packages(system: System, source: Source, branch: int) -> list[str]:
    """The fabric manager first."""
    if not system.uses_apt:
        manager = "nvidia-fabricmanager" if branch >= _UNSUFFIXED_FABRIC_FROM else "nvidia-fabric-manager"
        return [
            manager,
            "libnvidia-nscq" if branch >= _UNSUFFIXED_FABRIC_FROM else f"libnvidia-nscq-{branch}",
        ]
    is_suffixed = branch < _UNSUFFIXED_FABRIC_FROM or (source, system.id) == ("distribution", "ubuntu")
    return [f"{name}{f'-{branch}' * is_suffixed}" for name in ("nvidia-fabricmanager", "libnvidia-nscq")]


def cuda_package(cuda: str) -> str:
    return f"cuda-toolkit-{cuda.replace('.', '-')}"


def cudnn_package(cudnn: str, cuda: str) -> str:
    return f"libcudnn9-cuda-{cuda.partition('.')[0]}" if cudnn.startswith("9") else f"libcudnn{cudnn[0]}"
