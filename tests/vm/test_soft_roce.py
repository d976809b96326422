"""RDMA on the kernel's own software RoCE device."""

from gpuyard.catalog.systems import find_system
from gpuyard.hosts.apply.host_run import HostRun, Rollout
from gpuyard.hosts.apply.maintenance import DrainOptions
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.plan.rdma import plan_rdma
from gpuyard.hosts.plan.steps import PlanDraft
from gpuyard.hosts.survey.collect import connect
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.reading import survey_host
from gpuyard.spec.load import check_file
from tests.vm.guest import Guest
from tests.vm.test_guest import RADEON_WITH_AUDIO

ADD_PORT = """ip link add spare up type dummy; ip address add 10.9.0.1/24 dev spare
modprobe rdma_rxe; rdma link add rxe0 type rxe netdev spare"""
# Like a pod, it has no privilege, and only the two nodes that the agent gives.
SEND_AS_A_JOB = """unshare --mount sh -e << 'END'
cp -a /dev/infiniband/uverbs0 /dev/infiniband/rdma_cm /root
mount -t tmpfs -o mode=755 tmpfs /dev/infiniband
mv /root/uverbs0 /root/rdma_cm /dev/infiniband
ping='setpriv --reuid nobody --regid nogroup --clear-groups timeout 60 rping -a 10.9.0.1 -C 1 -V'
$ping -s > /dev/null 2>&1 &
until rdma resource show cm_id | grep -q LISTEN; do kill -0 $!; done
$ping -c -v
END"""


def test_a_port_is_set_up_carries_data_and_is_missed_when_down(site, images):
    guest = Guest(site, images, RADEON_WITH_AUDIO)
    site.spec("")
    spec = check_file(site.folder / "cluster.toml").spec
    context = PoolContext("gpu", spec.pools["gpu"], spec.mirrors, [])
    transport = connect(spec.pools["gpu"].targets()[0], spec.ssh)

    def doctor():
        return site("doctor", "--host", "guest", "--spec", "cluster.toml").stdout

    def planner(facts):
        """The guest's GPU is made up, so the rest of a plan could not be applied."""
        plan_rdma(draft := PlanDraft(facts, find_system(facts.os_name), context))
        return draft.plan

    assert "no InfiniBand or RoCE card" in doctor()
    guest.sh(ADD_PORT)
    assert "RDMA lacks the modules ib_umad and rdma_ucm" in doctor()

    facts = Facts(survey_host(transport))
    (port,) = facts.inventory.rdma_ports
    assert (port.name, port.is_active, port.is_infiniband, port.has_signal) == ("rxe0/1", True, False, True)
    options = DrainOptions(force=False, wait_s=60, boot_wait_s=600, nodes=None)
    rollout = Rollout(False, 1, options, site.folder / "known-good.toml", print)
    HostRun(transport, context, planner, facts, rollout).run()
    guest.reboot()
    guest.sh(ADD_PORT)
    assert "1 of 1 port active" in doctor()
    assert guest.sh("ulimit -l") == "unlimited\n"
    assert "rdma-ping-0" in guest.sh(SEND_AS_A_JOB)

    guest.sh("ip link set spare down")
    assert "there is no link on rxe0/1" in doctor()
