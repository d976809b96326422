"""pyproject.toml declares what the source imports, and no more."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.checkout import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Each is a part of a declared package, which picks its version.
PARTS = {"pydantic_core", "keystoneauth1"}


def imported_packages():
    """Each top-level name that the source imports from others, with the distributions that provide it."""
    modules = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    outside = (
        {name.partition(".")[0] for name in modules}
        - sys.stdlib_module_names
        - PARTS
        - {"gpuyard", "_typeshed"}
    )
    providers = packages_distributions()
    return {name: set(map(canonicalize_name, providers.get(name, ()))) for name in outside}


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def test_each_import_is_declared_and_each_dependency_is_imported():
    extras = [
        each for extra, group in PROJECT["optional-dependencies"].items() if extra != "dev" for each in group
    ]
    declared, imported = names(PROJECT["dependencies"] + extras), imported_packages()
    assert [name for name, providers in imported.items() if not providers & declared] == []
    # pip is run as a program, to build gpuyard's image.
    assert declared.difference(*imported.values()) == {"pip"}
