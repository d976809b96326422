import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.agent.labels import node_labels
from gpuyard.agent.offers import offers, withheld_because
from gpuyard.hardware.source import scan
from gpuyard.kube.names import label_value
from tests.support.machines import FakeMachine, a100_box, three_vendor_box

NFD = "feature.node.kubernetes.io"
VALID = re.compile(r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?")


def labels_of(source, simulated=False):
    inventory = scan(str(source)).inventory
    return node_labels(
        inventory, [gpu for gpu in inventory.gpus if not gpu.integrated], simulated, 1_800_000_000
    )


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path / "machine")


def test_a_gpu_without_a_driver_is_labelled_from_pci_alone(machine):
    machine.write(f"{machine.pci('0000:41:00.0', '10de:2236', '0302')}/sriov_totalvfs", 32)
    machine.pci("0000:03:00.0", "1a03:2000", "0300")
    machine.pci("0000:04:00.0", "15b3:101b", "0207")
    machine.pci("0000:05:00.0", "144d:a808", "0108")
    assert labels_of(machine.root) == {
        **{
            f"{NFD}/pci-{device}.present": "true"
            for device in ("0302_10de", "10de", "0300_1a03", "1a03", "15b3")
        },
        **{f"{NFD}/pci-{device}.sriov.capable": "true" for device in ("0302_10de", "10de")},
        "gpuyard.io/vendor": "nvidia",
        "gpuyard.io/model": "A10",
        "gpuyard.io/count": "1",
        "nvidia.com/gpu.present": "true",
    }


def test_every_label_of_gfd_is_there_in_its_form(shared):
    lines = [f"{key}={value}" for key, value in labels_of(shared / "nvidia-smi-xml/nv-h100.xml").items()]
    for pattern in (shared / "gfd-labels/expected-output.txt").read_text().split():
        assert any(re.match(pattern, line) for line in lines), pattern
    assert {
        "nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3",
        "nvidia.com/mig.capable=true",
        f"{NFD}/pci-10de.present=true",
    } <= set(lines)


def test_a_mixed_node_describes_its_most_numerous_nvidia_model(tmp_path):
    expected = {
        "gpuyard.io/model": "mixed",
        "gpuyard.io/count": "5",
        "gpuyard.io/simulated": "true",
        "nvidia.com/gpu.product": "NVIDIA-A100-80GB-PCIe",
        "nvidia.com/gpu.count": "4",
        "nvidia.com/gpu.memory": "81920",
        "nvidia.com/gpu.family": "ampere",
        "nvidia.com/gpu.mode": "compute",
        "nvidia.com/gpu.machine": "Example-Server-rev.-2",
        "nvidia.com/gpu.compute.major": "8",
        "nvidia.com/cuda.driver-version.revision": "02",
        "nvidia.com/cuda.runtime-version.full": "11.4",
    }
    assert expected.items() <= labels_of(a100_box(tmp_path), simulated=True).items()


def test_amd_labels_with_one_kind(machine):
    for bus in ("26", "27"):
        machine.amd(f"0000:{bus}:00.0", "74a1", 192, partitions=2)
    expected = {
        f"{NFD}/amd-gpu": "true",
        "amd.com/gpu.device-id": "74a1",
        "amd.com/gpu.product-name": "AMD_Instinct_MI300X",
        "amd.com/gpu.family": "AI",
        "amd.com/gpu.vram": "192G",
        "amd.com/gpu.simd-count": "416",
        "amd.com/gpu.cu-count": "104",
        "amd.com/gpu.driver-version": "6.10.5",
        "amd.com/gpu.compute-memory-partition": "dpx_nps1",
        "amd.com/gpu.compute-partitioning-supported": "true",
        "beta.amd.com/gpu.vram": "192G",
        "beta.amd.com/gpu.vram.192G": "2",
    }
    assert expected.items() <= labels_of(machine.root).items()


def test_three_vendors_on_one_node(tmp_path):
    labels = labels_of(three_vendor_box(tmp_path))
    expected = {
        "gpuyard.io/vendor": "mixed",
        "amd.com/gpu.device-id.740f": "1",
        f"intel.{NFD}/gpu": "true",
        "gpu.intel.com/product": "Max_1550",
        "gpu.intel.com/device-id.0380-0bd5.count": "1",
    }
    assert expected.items() <= labels.items()
    assert "amd.com/gpu.device-id" not in labels


@given(st.text())
def test_any_text_becomes_a_valid_label_value(text):
    assert VALID.fullmatch(label_value(text * 9))


def test_only_gpus_with_a_working_driver_and_their_nodes_are_offered(tmp_path):
    (three_vendor_box(tmp_path) / "dev/dri/renderD130").unlink()
    inventory = scan(str(tmp_path)).inventory
    reasons = {gpu: withheld_because(gpu, inventory.device_nodes) for gpu in inventory.gpus}
    assert [reason for reason in reasons.values() if reason] == [
        "/dev/dri/renderD130 is missing",
        "it is bound to vfio-pci, not nvidia",
    ]
    offered = offers([gpu for gpu, reason in reasons.items() if not reason], inventory.links)
    assert {resource: list(offer.gpus) for resource, offer in offered.items()} == {
        "gpu.intel.com/i915": ["card1-0"],
        "gpu.intel.com/xe": ["card5-0"],
        "nvidia.com/gpu": ["GPU-22360000-0000-0000-0000-000000000000"],
        "amd.com/gpu": ["0000:27:00.0"],
    }
