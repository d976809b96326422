import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.hardware.source import scan
from gpuyard.model.jobs import Request
from gpuyard.scheduler.fifo import schedule
from gpuyard.scheduler.machine import Machine
from tests.support.machines import FakeMachine, a100_box, three_vendor_box


def machine_from(folder):
    inventory = scan(str(folder)).inventory
    return Machine(inventory.gpus, inventory.links, slots=4)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    return machine_from(a100_box(tmp_path_factory.mktemp("box")))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return machine_from(three_vendor_box(tmp_path_factory.mktemp("mixed")))


def decide(machine, requests, busy=(), free_slots=4):
    """Jobs are numbered from 1. Returns the GPUs of each that starts, by position, and the reasons."""
    lines = {}
    for job, request in enumerate(requests, 1):
        lines.setdefault(request, []).append(job)
    decision = schedule(lines, machine, {machine.gpus[index].id for index in busy}, free_slots)
    return {
        start.job: [machine.gpus.index(gpu) for gpu in start.gpus] for start in decision.starts
    }, decision.waits


def test_pairs_get_nvlink(box):
    assert decide(box, [Request(2), Request(2)])[0] == {1: [0, 2], 2: [1, 3]}


def test_any_gpu_means_the_largest_that_is_free(box):
    assert decide(box, [Request(1), Request(1)], busy=[0, 1, 2])[0] == {1: [3], 2: [4]}


def test_between_models_the_better_connected_set_wins(tmp_path):
    machine = FakeMachine(tmp_path)
    for bus in range(4):
        card = (
            ("20b5", "NVIDIA A100 80GB PCIe", 81920) if bus < 2 else ("1db1", "Tesla V100-SXM2-16GB", 16384)
        )
        machine.nvidia(f"0000:0{bus}:00.0", *card)
    rows = [
        "GPU0 GPU1 GPU2 GPU3",
        "GPU0 X SYS SYS SYS",
        "GPU1 SYS X SYS SYS",
        "GPU2 SYS SYS X NV2",
        "GPU3 SYS SYS NV2 X",
    ]
    machine.write("nvidia-smi-topo.txt", "\n".join(rows))
    assert decide(machine_from(tmp_path), [Request(2)])[0] == {1: [2, 3]}


def test_models_are_mixed_only_when_no_model_has_enough(box):
    assert decide(box, [Request(2)], busy=[0, 1])[0] == {1: [2, 3]}
    assert decide(box, [Request(2)], busy=[0, 1, 2])[0] == {1: [3, 4]}


def test_a_waiting_job_holds_back_only_jobs_that_want_its_gpus(box):
    requests = [Request(4, "a100"), Request(1, "A100"), Request(1, "t4"), Request(0)]
    starts, waits = decide(box, requests, busy=[0])
    assert starts == {3: [4], 4: []}
    assert waits == {
        requests[0]: "needs 4 a100 GPUs; 3 of 4 free",
        requests[1]: "needs 1 A100 GPU; 3 of 4 free, but job 1 came first",
    }


def test_a_job_that_waits_for_slots_is_not_overtaken(box):
    starts, waits = decide(box, [Request(slots=3), Request(1)], free_slots=2)
    assert starts == {}
    assert list(waits.values()) == [
        "needs 3 CPU slots; 2 of 4 free",
        "job 1 came first and waits for CPU slots",
    ]


def test_a_job_whose_hardware_has_gone_blocks_nobody(box):
    starts, waits = decide(box, [Request(6), Request(1)])
    assert list(starts) == [2]
    assert "this machine has 4 x A100 80 GiB, 1 x T4 15 GiB" in waits[Request(6)]


def test_a_pass_reads_no_further_than_a_lines_first_waiting_job(box):
    line = iter(range(1, 100_000))
    assert len(schedule({Request(2): line}, box, set(), 4).starts) == 2
    assert next(line) == 4


def test_integrated_gpus_go_only_to_jobs_that_ask(mixed):
    assert decide(mixed, [Request(1, vendor="intel")] * 2)[0] == {1: [4]}
    assert decide(mixed, [Request(1, vendor="intel", integrated=True)] * 2)[0] == {1: [4], 2: [0]}
    assert decide(mixed, [Request(1, "UHD Graphics 770")])[0] == {1: [0]}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (Request(3), "3 GPUs from one vendor"),
        (Request(1, "t4"), "1 x T4 16 GiB (it is bound to vfio-pci, not nvidia)"),
        (Request(1, "a100"), "1 a100 GPU, and this machine has"),
        (Request(2, vendor="intel"), "(integrated, so only with --integrated)"),
        (Request(slots=5), "the server has 4"),
    ],
)
def test_refusals_say_what_there_is(mixed, request_, words):
    assert words in mixed.refusal(request_)


def test_pci_ids_name_a_model(mixed):
    assert decide(mixed, [Request(1, "1002:740F")])[0] == {1: [3]}


requests = st.builds(
    Request, st.integers(0, 5), st.sampled_from([None, "a100", "t4"]), slots=st.integers(1, 4)
)


@given(st.lists(requests, max_size=12), st.sets(st.integers(0, 4)), st.integers(0, 4))
def test_nothing_is_given_twice_and_later_jobs_change_nothing_for_earlier_ones(box, queue, busy, free_slots):
    starts, waits = decide(box, queue, busy, free_slots)
    given_out = [gpu for gpus in starts.values() for gpu in gpus]
    assert len({*given_out, *busy}) == len(given_out) + len(busy)
    assert sum(queue[job - 1].slots for job in starts) <= free_slots
    for job, request in enumerate(queue, 1):
        if job in starts:
            assert len(starts[job]) == request.gpus
            assert all(box.gpus[gpu].is_model(request.model) for gpu in starts[job] if request.model)
        else:
            assert waits[request]
    earlier, _ = decide(box, queue[:-1], busy, free_slots)
    assert earlier == {job: gpus for job, gpus in starts.items() if job < len(queue)}
