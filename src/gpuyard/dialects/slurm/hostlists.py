"""Lists of hosts with ranges, such as `gpu[01-04,07],login`."""

from __future__ import annotations

from itertools import groupby

from gpuyard.common import lazy_re as re
from gpuyard.common.errors import RefusedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_NUMBERED = r"(?s)(.*?)([0-9]{0,9})"


def expand(text: str) -> list[str]:
    # Its module is slow to import, and few commands are given a list.
    from gpuyard.common.host_names import MAX_HOSTS, expand_ranges

    names: list[str] = []
    for pattern in re.findall(r"(?:\[[^][]*]|[^,\s])+", text):
        names += expand_ranges(pattern)
        if len(names) > MAX_HOSTS:
            raise RefusedError(f"the list names more than the limit of {MAX_HOSTS} hosts; name fewer")
        if {"[", "]"} & set(names[-1]):
            raise RefusedError(f"'{pattern[:100]}' is not a list of hosts; write it as gpu[01-04,07]")
    return names


def compress(names: Iterable[str]) -> str:
    """Fold neighbours that differ only in their last number. The order stays, as it gives the ranks."""
    lists = []
    for (prefix, has_number), group in groupby(map(_split, names), lambda name: (name[0], bool(name[1]))):
        numbers = [number for _, number in group]
        if has_number and len(numbers) > 1:
            lists.append(f"{prefix}[{_ranges(numbers)}]")
        else:
            lists += [prefix + number for number in numbers]
    return ",".join(lists)


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names so that node9 comes before node10."""
    return sorted(names, key=lambda name: ((parts := _split(name))[0], len(parts[1]), parts[1]))


def _split(name: str) -> tuple[str, str]:
    found = re.fullmatch(_NUMBERED, name)
    assert found
    return found[1], found[2]


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        # The first number of a range gives the padding of all.
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)
