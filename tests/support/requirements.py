"""What a test needs of the machine. Where it is missing the test skips, and under CI it fails."""

import os
import shutil

import pytest


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_root():
    require(os.geteuid() == 0, "needs root")


def require_program(name):
    require(shutil.which(name), f"needs {name}")
