"""What users install works away from the checkout: the wheel, a git URL and the image."""

import os
import sys
import tomllib
from pathlib import Path

import pytest

from gpuyard import __version__
from tests.project.containerfile import ContainerfileImage
from tests.support.checkout import ROOT, call, commit_working_tree, make
from tests.support.machines import a100_box
from tests.support.requirements import require_tool
from tests.tools.table import CONDA

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ",".join(PROJECT["optional-dependencies"].keys() - {"dev"})
IMPORT_EVERY_MODULE = """
import gpuyard, importlib, pkgutil
for module in pkgutil.walk_packages(gpuyard.__path__, "gpuyard."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""
PRINT_IMAGE_NAME = "from gpuyard.bundle.own_images import OwnImages; print(OwnImages('', None).gpuyard_name)"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return commit_working_tree(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def wheel(repository):
    make(repository, "wheel")
    (built,) = repository.glob("dist/*.whl")
    return built


def assert_runs_the_main_job(venv):
    gpuyard, folder = venv / "bin/gpuyard", venv.parent
    options = {"cwd": folder, "env": {**os.environ, "GPUYARD_SNAPSHOT": str(a100_box(folder / "box"))}}
    try:
        output = call(
            gpuyard, "run", "--gpus", 2, "--model", "a100", "--", "printenv", "GPUYARD_GPUS", **options
        )
        assert call(gpuyard.with_name("qrsh"), "-l", "gpu=2,a100", "echo $SGE_GPU", **options) == "0,2\n"
    finally:
        call(gpuyard, "stop", **options)
    assert output == "0000:17:00.0,0000:b1:00.0\n"
    assert "serve --system" in call(gpuyard, "serve", "--print-unit")
    assert Path(call(gpuyard, "chart").strip(), "templates/_helpers.tpl").is_file()
    assert call(gpuyard, "demo", cwd=folder).count("succeeded") == 5


def test_the_wheel_with_the_locked_dependencies(wheel, tmp_path):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv]
    call(*pip, "install", "--no-compile", "--no-deps", "--require-hashes", "-r", ROOT / "requirements.lock")
    call(*pip, "install", "--no-compile", "--no-deps", "--no-index", wheel)
    call(*pip, "check")
    call(venv / "bin/python", "-c", "import gpuyard.agent.loop", cwd=tmp_path)
    names = {
        call(each, "-c", PRINT_IMAGE_NAME, cwd=tmp_path) for each in (venv / "bin/python", sys.executable)
    }
    assert len(names) == 1, "the wheel and the clone give different images"
    assert_runs_the_main_job(venv)


# These three resolve against today's index, so a release elsewhere can fail them.


@pytest.mark.slow
def test_the_wheel_with_the_newest_dependencies(wheel, tmp_path):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/pip", "install", "--no-compile", f"{wheel}[{EXTRAS}]")
    call(venv / "bin/python", "-c", IMPORT_EVERY_MODULE, cwd=tmp_path)
    assert_runs_the_main_job(venv)


@pytest.mark.slow
def test_the_wheel_with_the_oldest_dependencies_on_the_oldest_python(repository, wheel, tmp_path):
    venv = tmp_path / "venv"
    call(require_tool(CONDA) / "bin/python", "-m", "venv", "--without-pip", venv)
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", venv, "--only-binary", ":all:"]
    call(*install, "--resolution=lowest-direct", f"--extra={EXTRAS}", "-r", repository / "pyproject.toml")
    call(*install, "--no-deps", wheel)
    call(venv / "bin/python", "-c", IMPORT_EVERY_MODULE, cwd=tmp_path)
    assert_runs_the_main_job(venv)


@pytest.mark.slow
def test_a_git_url(repository, tmp_path):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/pip", "install", "--no-compile", f"git+file://{repository}")
    assert_runs_the_main_job(venv)


@pytest.mark.slow
def test_make_dist_builds_the_wheel_and_an_image_that_runs_the_main_job(tmp_path):
    built_image = ContainerfileImage(tmp_path)
    assert [path.name for path in built_image.source.glob("dist/*")] == [
        f"gpuyard-{__version__}-py3-none-any.whl"
    ]
    assert built_image.run("gpuyard demo").count("succeeded") == 5
