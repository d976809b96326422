from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from gpuyard.hardware.links import link_score
from gpuyard.hardware.selection import best_connected

PAIRS = {frozenset("ac"): "NV4", frozenset("bd"): "NV4", frozenset("ab"): "PIX"}


def test_nvlink_beats_pcie():
    assert best_connected("abc", 2, PAIRS) == ["a", "c"]


def test_a_single_gpu_does_not_break_a_free_pair():
    assert best_connected("abd", 1, PAIRS) == ["a"]
    assert best_connected("acd", 1, PAIRS) == ["d"]


def test_required_gpus_are_kept():
    assert best_connected("abcd", 2, PAIRS, required=["d"]) == ["b", "d"]


def test_a_machine_too_large_to_search_still_gives_one_island():
    gpus = [str(number) for number in range(32)]
    links = {frozenset(pair): "XGMI" for island in range(4) for pair in combinations(gpus[island::4], 2)}
    assert best_connected(gpus[1:], 8, links) == gpus[1::4]


@given(st.data())
def test_no_other_set_is_better_connected(data):
    gpus = list("abcdefg")
    kinds = st.sampled_from(["SYS", "NODE", "PIX", "NV1", "NV2"])
    links = {frozenset(pair): data.draw(kinds) for pair in combinations(gpus, 2)}
    count = data.draw(st.integers(1, len(gpus)))

    def total(chosen):
        return sum(link_score(links[frozenset(pair)]) for pair in combinations(chosen, 2))

    chosen = best_connected(gpus, count, links)
    assert len(set(chosen)) == count
    assert total(chosen) == max(map(total, combinations(gpus, count)))
