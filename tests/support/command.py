"""The installed `gpuyard` command."""

import subprocess
import sys
from pathlib import Path

GPUYARD = Path(sys.executable).with_name("gpuyard")


def gpuyard(*arguments, **options):
    options = {
        "stdin": None if "input" in options else subprocess.DEVNULL,
        "capture_output": True,
        "text": True,
        "timeout": 120,
        **options,
    }
    return subprocess.run([GPUYARD, *map(str, arguments)], **options)


def slow_imports(yard, module, words):
    """Run the module's `main`. Some installers' launchers import `re` themselves, so it goes without one."""
    program = f"from gpuyard.{module} import main; main()"
    report = yard.out(f"{sys.executable} -X importtime -c '{program}' {words} 2>&1")
    imported = {line.split()[-1] for line in report.partition("| site\n")[2].splitlines()}
    assert "gpuyard.client.http" in imported
    return imported & {"re", "enum", "typing", "json", "socket", "pathlib", "collections", "contextlib"}
