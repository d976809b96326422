"""Jobs over several nodes get the nodes' RDMA devices from the agent. The cards are made up."""

import subprocess

import pytest

from tests.lab.cluster_yard import ClusterYard
from tests.support.machines import FakeMachine
from tests.support.waiting import until

pytestmark = [pytest.mark.xdist_group("one lab at a time"), pytest.mark.slow]

CARD = "0000:0c:00.0"
REPORT = """echo $(ls /dev/infiniband 2> /dev/null) $(ip -o -4 address show eth0 | grep -o 'inet 10.7.') \\
    $([ $(ulimit -Sl) = 64 ] && echo limited)"""


def test_each_kind_of_link(lab, tmp_path):
    machines = {}
    for node in ("n1", "n2"):
        machines[node] = machine = FakeMachine(tmp_path / node, real_nodes=True)
        machine.nvidia("0000:04:00.0", "1eb8", "Tesla T4", 15360)
        machine.pci(CARD, "15b3:1021", "0207", driver="mlx5_core")
        machine.rdma_port(CARD, "mlx5_0")
        for minor, name in enumerate(("uverbs0", "rdma_cm", "umad0"), 200):
            machine.node(f"infiniband/{name}", "nvidia", minor)
        lab.start_agent(node, machine.root)
    yard = ClusterYard(lab, tmp_path / "yard", "gangs.rdma = true")

    def await_units(kind, units, nodes=machines):
        until(lambda: all(lab.allocatable(node, f"rdma.gpuyard.io/{kind}") == units for node in nodes))

    def run(hosts):
        (yard.shared / "report.sh").write_text(REPORT)
        line = f"ulimit -Sl 64; gpuyard run --nodes {hosts} --gpus 1 -- sh report.sh"
        return yard.out(f"cd {yard.shared}; {line}").splitlines()

    try:
        await_units("infiniband", 256)
        yard.start_server()
        assert run(2) == ["rdma_cm uverbs0 inet 10.78"] * 2
        assert run(1) == ["inet 10.78 limited"]
        machines["n2"].rdma_port(CARD, "mlx5_0", layer="Ethernet")
        await_units("roce", 256, ["n2"])
        await_units("infiniband", 0, ["n2"])
        assert run(2) == ["rdma_cm uverbs0 inet 10.77"] * 2
        (machines["n2"].root / "dev/infiniband/uverbs0").unlink()
        await_units("roce", 0, ["n2"])
        assert run(2) == ["inet 10.78"] * 2
        # The server deletes a job's Secret after the job has ended, and later tests must find none.
        yard.assert_nothing_is_left()
    finally:
        yard.close()
        lab.clear()
        for node in machines:
            subprocess.run(lab.agent_command(node, "", "--withdraw"), check=True)
