"""Choosing the best-connected set of GPUs."""

from collections.abc import Sequence
from itertools import combinations
from math import comb

from gpuyard.hardware.links import Links, link_score

# Enough to try every choice of 8 among 16.
_EXHAUSTIVE_LIMIT = 13_000


def best_connected(free: Sequence[str], count: int, links: Links, required: Sequence[str] = ()) -> list[str]:
    """The `count` GPUs of `free`, `required` among them, with the highest sum of link scores.

    Among equals, the set that cuts the fewest good links wins, so that a one-GPU job does not
    break up a free NVLink pair. The order of `free` settles the remaining ties.
    """
    score = [[0 if a == b else link_score(links.get(frozenset((a, b)))) for b in free] for a in free]
    reach = [sum(row) for row in score]

    def merit(chosen: Sequence[int]) -> tuple[int, int]:
        return sum(score[a][b] for a, b in combinations(chosen, 2)), -sum(reach[a] for a in chosen)

    def grown_from(chosen: list[int]) -> list[int]:
        while len(chosen) < count:
            rest = (gpu for gpu in others if gpu not in chosen)
            chosen.append(max(rest, key=lambda gpu: (sum(score[gpu][a] for a in chosen), -reach[gpu])))
        return chosen

    fixed = [position for position, gpu in enumerate(free) if gpu in required]
    others = [position for position, gpu in enumerate(free) if gpu not in required]
    missing = count - len(fixed)
    if comb(len(others), missing) <= _EXHAUSTIVE_LIMIT:
        candidates = ([*fixed, *extra] for extra in combinations(others, missing))
    else:
        candidates = (grown_from([*fixed, seed]) for seed in others)
    return [free[position] for position in sorted(max(candidates, key=merit))]
