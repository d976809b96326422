"""How the agent divides GPUs among pods, and its metrics under DCGM exporter's names."""

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpuyard.agent.dcgm_metrics import DcgmMetrics
from gpuyard.agent.devices import all_units
from gpuyard.agent.kubelet import Holding
from gpuyard.agent.pod_parts import parts_held
from gpuyard.hardware.sampling.sampler import GpuSampler
from gpuyard.hardware.sampling.samples import Extras
from tests.agent.nodes import Node
from tests.stats.readings import reading
from tests.support.machines import FakeMachine

PLAIN, DIVIDED, AMD = "0000:b1:00.0", "0000:b2:00.0", "0000:c1:00.0"


def box(root):
    machine = FakeMachine(root)
    uuid = machine.nvidia(PLAIN, "20b5", "NVIDIA A100 80GB PCIe", 81920)
    machine.nvidia(DIVIDED, "20b5", "NVIDIA A100 80GB PCIe", 81920)
    machine.mig(DIVIDED, "3g.40gb", "1g.10gb")
    machine.amd(AMD, "74a1", 192, partitions=2)
    return machine, uuid


def test_each_way_of_holding_a_gpu_gives_a_part(tmp_path):
    _, uuid = box(tmp_path)
    gpus = Node(tmp_path).offer().health.gpus
    plain, _, amd = (all_units(gpu) for gpu in gpus)

    def parts(*held, shares=1, fractions={}):  # noqa: B006
        return parts_held(
            gpus, [Holding("", device, "ns", pod, "c") for pod, device in held], shares, fractions
        )

    assert parts(("a", uuid), ("b", "MIG-1-2"), ("c", amd[2].dra_name), ("d", "eth0")) == {
        PLAIN: {"ns/a": 1},
        f"{DIVIDED}/1": {"ns/b": 1},
        AMD: {"ns/c": 0.5},
    }
    assert parts(("a", f"{uuid}::0"), ("a", f"{uuid}::3"), shares=4) == {PLAIN: {"ns/a": 0.5}}
    claim = plain[0].dra_name
    assert parts(("a", claim), ("b", claim)) == {PLAIN: {"ns/a": 0.5, "ns/b": 0.5}}
    assert parts(("a", claim), fractions={"ns/a": 0.25}) == {PLAIN: {"ns/a": 0.25}}


def scraped(node, held=()):
    offer, registry = node.offer(held), CollectorRegistry()
    samples = GpuSampler(node.source).read(offer.health.gpus, Extras(sensors=True))
    registry.register(DcgmMetrics("gpu01", lambda: offer, lambda: samples, node._health))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return [sample for family in families for sample in family.samples]


def test_dcgm_names_come_on_request_and_leave_out_what_is_not_read(tmp_path):
    machine, uuid = box(tmp_path)
    machine.nvidia_state(PLAIN, reading(80, 300) + "<total_energy>5000</total_energy>")
    machine.write(f"sys/bus/pci/devices/{AMD}/gpu_busy_percent", 7)
    machine.log("NVRM: Xid (PCI:0000:b1:00): 79, pid=1, GPU has fallen off the bus.")
    assert scraped(Node(tmp_path)) == []
    samples = scraped(
        Node(tmp_path, dcgm_names=True), [("nvidia.com/gpu", uuid), ("nvidia.com/gpu", "MIG-1-2")]
    )
    labels = {"gpu": "0", "UUID": uuid, "pci_bus_id": "00000000:B1:00.0", "device": "nvidia0"}
    labels |= {"modelName": "NVIDIA A100 80GB PCIe", "Hostname": "gpu01", "hostname": "gpu01"}
    labels |= {"namespace": "team", "pod": "pod", "container": "main"}
    assert {each.name: each.value for each in samples if each.labels == labels} == {
        "DCGM_FI_DEV_GPU_UTIL": 80,
        "DCGM_FI_DEV_FB_USED": 512,
        "DCGM_FI_DEV_POWER_USAGE": 300,
        "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": 5000,
        "DCGM_FI_DEV_XID_ERRORS": 79,
    }
    instances = [each.labels for each in samples if "XID" in each.name and each.labels["gpu"] == "1"]
    assert [(each["GPU_I_PROFILE"], each["GPU_I_ID"], each.get("pod")) for each in instances] == [
        ("3g.40gb", "1", None),
        ("1g.10gb", "2", "pod"),
    ]
    assert [(each.name, each.value) for each in samples if each.labels["gpu"] == "2"] == [
        ("DCGM_FI_DEV_GPU_UTIL", 7)
    ]
