"""Building gpuyard's image and the jobs' default image, with no container engine.

gpuyard's is the base, a layer with the locked dependencies, and a layer with the gpuyard that is running.
"""

import hashlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import distribution
from pathlib import Path

import gpuyard
from gpuyard.bundle.cache import cached
from gpuyard.bundle.oci import (
    Image,
    Layer,
    add_bytes,
    add_file,
    add_folders,
    add_link,
    write_image,
    writing_layer,
)
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import redacted

BASE_IMAGE = (
    "docker.io/library/python:3.13.16-slim-trixie"
    "@sha256:70729b46c69b4f1e97c4822c1af3df53a1476cf5ddc6c087c0c10bc3a5678c2f"
)
LOCK = Path(__file__).with_name("requirements.lock")

# These three describe the base.
_PYTHON = "3.13"
_PYTHON_FOLDER = "/usr/local/bin"
_GLIBC_MINOR = 41

_PREFIX = "opt/gpuyard"
_SITE_PACKAGES = f"{_PREFIX}/lib/python{_PYTHON}/site-packages"
_SETTINGS = {
    "Entrypoint": ["gpuyard"],
    "Env": [
        f"PATH=/{_PREFIX}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        # Only the image's own Python could compile its modules, and a pod's root folder is read-only.
        "PYTHONPYCACHEPREFIX=/dev/shm/pycache",
    ],
}
_SCRIPT = "#!/{prefix}/bin/python3\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n"


@dataclass(frozen=True)
class OwnImages:
    base_name: str
    """It must change whenever the base does."""
    base: Callable[[str], Image]
    """Gives the base for an architecture."""

    @cached_property
    def gpuyard_name(self) -> str:
        parts = [self.base_name.encode(), LOCK.read_bytes()]
        parts += [part for name, data in self._own_files.items() for part in (name.encode(), data)]
        return f"localhost/gpuyard:{gpuyard.__version__}-{_digest(*parts)}"

    @property
    def job_name(self) -> str:
        return f"localhost/gpuyard-job:{_digest(self.base_name.encode())}"

    def write_gpuyard_image(self, path: Path, architecture: str, name: str | None = None) -> None:
        libraries = f"layers/dependencies-{_PYTHON}-{architecture}-{_digest(LOCK.read_bytes())}.tar.gz"
        files = [cached(libraries, partial(_write_dependencies, architecture)), path.with_name("own.tar.gz")]
        with writing_layer(files[-1]) as layer:
            add_folders(layer, [*self._own_files])
            for file, data in self._own_files.items():
                add_bytes(layer, file, data, 0o755 if file.startswith(f"{_PREFIX}/bin/") else 0o644)
            for link in ("python", "python3"):
                add_link(layer, f"{_PREFIX}/bin/{link}", f"{_PYTHON_FOLDER}/python3")
        layers = [*self.base(architecture).layers, *map(Layer.read, files)]
        write_image(path, name or self.gpuyard_name, Image(architecture, layers, _SETTINGS))
        files[-1].unlink()

    def write_job_image(self, path: Path, architecture: str) -> None:
        write_image(path, self.job_name, self.base(architecture))

    @cached_property
    def _own_files(self) -> dict[str, bytes]:
        return dict(sorted(_environment_with_gpuyard()))


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:12]


def _environment_with_gpuyard() -> Iterator[tuple[str, bytes]]:
    yield f"{_PREFIX}/pyvenv.cfg", f"home = {_PYTHON_FOLDER}\ninclude-system-site-packages = false\n".encode()
    package = Path(gpuyard.__file__).parent
    for file in package.rglob("*"):
        relative = file.relative_to(package)
        is_stray = any(part == "__pycache__" or part.startswith(".") for part in relative.parts)
        if file.is_file() and not is_stray:
            yield f"{_SITE_PACKAGES}/gpuyard/{relative}", file.read_bytes()
    installed = distribution("gpuyard")
    for entry in installed.entry_points.select(group="console_scripts"):
        script = _SCRIPT.format(prefix=_PREFIX, module=entry.module, function=entry.attr)
        yield f"{_PREFIX}/bin/{entry.name}", script.encode()
    for name in ("LICENSE", "NOTICE"):
        yield f"{_PREFIX}/{name}", (installed.read_text(f"licenses/{name}") or "").encode()


def _write_dependencies(architecture: str, path: Path) -> None:
    folder = path.with_name("site-packages")
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1))]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-input"]
    command += ["--no-deps", "--require-hashes", "--only-binary=:all:", f"--requirement={LOCK}"]
    command += [f"--target={folder}", "--no-compile", "--implementation=cp", f"--python-version={_PYTHON}"]
    command += [f"--platform={each}_{architecture}" for each in platforms]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = redacted(done.stderr.strip().rpartition("ERROR: ")[2].partition("\n")[0])
        raise GpuyardError(
            f"pip could not fetch the libraries of gpuyard's image: {cause}; "
            "check that pip works on this machine, or use --bundle"
        )
    files = {
        f"{_SITE_PACKAGES}/{file.relative_to(folder)}": file
        for file in sorted(folder.rglob("*"))
        # The scripts, which RECORD lists too, name this machine's Python.
        if file.is_file() and file.parent != folder / "bin" and file.name != "RECORD"
    }
    with writing_layer(path) as layer:
        add_folders(layer, [*files])
        for name, file in files.items():
            add_file(layer, name, file)
