"""Which cores a job is kept on. tests/vm/test_cgroups.py has the kernel's side."""

from types import SimpleNamespace

import pytest

from gpuyard.runners.local.cores import cores_by_numa_node, near_cores
from gpuyard.scheduler.nodes import Grant

CORES = {0: set(range(8)), 1: set(range(8, 16))}
CARDS = {
    name: SimpleNamespace(numa_node=node) for name, node in zip("abcde", (0, 0, 1, 1, None), strict=True)
}


def test_the_kernels_lists_are_read_without_the_cores_that_the_server_may_not_use(tmp_path):
    for node, text in enumerate(["0-2,8-9\n", "4\n", "\n"]):
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(text)
    assert cores_by_numa_node(range(1, 9), tmp_path) == {0: {1, 2, 8}, 1: {4}, 2: set()}


@pytest.mark.parametrize(
    ("cards", "share", "slots", "machine_slots", "node"),
    [
        ("a", 1000, 4, 16, 0),
        ("cd", 1000, 8, 16, 1),
        ("c", 1000, 8, 32, 1),
        ("a", 500, 2, 16, 0),
        ("a", 1000, 5, 16, None),
        ("a", 500, 3, 16, None),
        ("ac", 1000, 2, 16, None),
        ("ae", 1000, 1, 16, None),
        ("", 1000, 1, 16, None),
    ],
)
def test_a_job_stays_near_its_cards_if_their_part_of_the_cores_is_enough(
    cards, share, slots, machine_slots, node
):
    grant = Grant("node", slots, cards=tuple(cards), share=share)
    assert near_cores(grant, CARDS, CORES, machine_slots) == CORES.get(node)
