"""Access to the catalog's data files."""

from importlib.resources import files


def data_text(name: str) -> str:
    return (files("gpuyard.catalog") / "data" / name).read_text(encoding="utf-8")
