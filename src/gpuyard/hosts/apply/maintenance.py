"""Taking a host out of service, rebooting and verifying it, and putting it back."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from gpuyard.common import paths
from gpuyard.common.errors import HostError, HostLostError, RefusedError
from gpuyard.common.parallel import check_interrupt
from gpuyard.common.retry import Retrier
from gpuyard.common.text import counted, listed
from gpuyard.hosts.apply.verify import known_good_records, verify_gpus
from gpuyard.hosts.scripts import survey_library
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.holders import holders_in
from gpuyard.kube.client import KubeError
from gpuyard.kube.drain import EvictablePod, Nodes
from gpuyard.remote.transport import Transport
from gpuyard.solvers.known_good import VerifiedSetup

_BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
_VERIFY_TIMEOUT_S = 2 * 3600
_WAIT_OR_FORCE = "allow longer with --wait, or use --force"


@dataclass(frozen=True)
class DrainOptions:
    force: bool
    wait_s: float
    """How long to wait for pods and batch jobs to end, and for the node to be Ready."""
    boot_wait_s: float
    nodes: Nodes | None
    """The Kubernetes cluster in which hosts are drained."""


class BootTimeoutError(HostError):
    """A host did not come back from its reboot."""


class HostMaintenance:
    """One host's time out of service: `drain`, then any of `reboot` and `verify`, and always `resume`."""

    def __init__(
        self, transport: Transport, facts: Facts, options: DrainOptions, say: Callable[[str], None]
    ) -> None:
        self._transport, self._facts, self._options, self._say = transport, facts, options, say
        nodes = self._nodes = options.nodes
        self._node = nodes.find(facts.node_names, facts.boot_id) if nodes and not facts.is_chroot else None
        self._has_started_drain = self._is_drained = self._has_bad_gpus = False

    def check(self) -> None:
        """Refuse a host that can't be drained, however long one waits."""
        if self._options.force:
            return
        if self._facts.kubelet and not self._node:
            remedy = "it is no node of the given cluster" if self._nodes else "give a kubeconfig to drain it"
            raise RefusedError(f"it runs a kubelet, and {remedy}; --force goes on without draining")
        if vms := self._facts.holders("vfio/*"):
            raise RefusedError(
                f"its devices are in use by {listed(vms)}; shut those VMs down, or use --force"
            )

    def drain(self) -> None:
        """Keep new work off the host, wait for its batch jobs to end, and evict its pods."""
        self._has_started_drain = True
        self._hold_batch_jobs()
        if self._nodes and self._node:
            self._say(f"cordoning and draining the node {self._node.name}")
            self._nodes.cordon(self._node.name)
            if not self._options.force:
                # The other pods stay until then, since the queue's server may be one of them.
                self._wait_for(partial(_queued_jobs, self._nodes, self._node.name), _WAIT_OR_FORCE)
            self._wait_for(partial(self._evict, self._nodes, self._node.name), "allow longer with --wait")
        if not self._options.force:
            self._wait_for(self._running_batch_jobs, _WAIT_OR_FORCE)
        self._is_drained = True

    def wait_until_idle(self, nodes: Sequence[str]) -> None:
        """Wait for the work that no queue knows of, on the GPUs whose device nodes match."""

        def outsiders() -> str | None:
            listing = self._transport.run(f"{survey_library()}holders 2> /dev/null")
            work = [each for each in holders_in(listing, nodes) if each.is_work]
            return f"{listed(work[:5])} to stop using a GPU" if work else None

        if not self._options.force:
            self._wait_for(outsiders, f"end that, {_WAIT_OR_FORCE}")

    def reboot(self) -> None:
        """Reboot the host. Unless it is this machine, wait until it could take work again."""
        old_boot_id = self._transport.run(_BOOT_ID).split()[-1]
        self._say("rebooting")
        with suppress(HostLostError):
            self._transport.run("systemctl --no-block reboot", 60)
        if self._transport.target.is_local:
            return
        self._say("waiting for it to come back")
        limit_s = self._options.boot_wait_s
        if not Retrier(limit_s, longest_pause_s=1).until(partial(self._has_booted, old_boot_id)):
            raise BootTimeoutError(f"it did not come back within {limit_s:.0f} s; look at its console")
        self._transport.run("timeout 900 systemctl is-system-running --wait > /dev/null; :", 1000)
        self._hold_batch_jobs()
        # The next hosts must not go down while this one can't take their pods yet.
        if self._nodes and self._node and self._node.is_ready:
            self._wait_for(
                partial(_readiness, self._nodes, self._node.name, old_boot_id), "look at its kubelet"
            )

    def verify(self, facts: Facts) -> list[VerifiedSetup]:
        """Run a kernel on each GPU, and return what passed. After a wrong result, batch jobs stay held."""
        results = verify_gpus(partial(self._transport.run, timeout_s=_VERIFY_TIMEOUT_S), facts)
        # Intel's GPUs get no driver from gpuyard, and seldom have OpenCL on the host.
        if bad := [each for each in results if each.verdict != "passed" and each.gpu.vendor != "intel"]:
            self._has_bad_gpus = any(each.verdict == "failed" for each in bad)
            if self._has_bad_gpus:
                self._hold_batch_jobs()
            raise HostError(f"verify did not pass: {listed(bad[:4])}")
        self._has_bad_gpus = False
        return known_good_records(facts, results)

    def resume(self, has_succeeded: bool) -> str | None:
        """Let work start again. A node that may be half changed stays cordoned, and its name is returned."""
        if not self._has_bad_gpus and (self._has_started_drain or self._facts.exists(paths.MAINTENANCE)):
            with suppress(HostError):
                self._transport.run(shlex.join(["rm", "-f", paths.MAINTENANCE]), 60)
        if self._nodes and self._node:
            if not has_succeeded and (self._is_drained or self._node.has_own_cordon):
                return self._node.name
            if self._has_started_drain or self._node.has_own_cordon:
                self._nodes.lift_own_cordon(self._node.name)
        return None

    def _hold_batch_jobs(self) -> None:
        self._transport.run(shlex.join(["install", "-D", "-m", "644", "/dev/null", paths.MAINTENANCE]))

    def _wait_for(self, obstacle: Callable[[], str | None], remedy: str) -> None:
        """Poll until `obstacle` returns None. Until then it returns what is being waited for."""
        reported = None
        for _ in Retrier(self._options.wait_s, longest_pause_s=1):
            check_interrupt()
            if not (found := obstacle()):
                return
            if found != reported:
                self._say(f"waiting for {found}")
                reported = found
        raise HostError(f"gave up waiting for {reported}; {remedy}")

    def _has_booted(self, old_boot_id: str) -> bool:
        self._transport.close()
        try:
            return self._transport.run(_BOOT_ID, 60).split()[-1:] not in ([old_boot_id], [])
        except HostError:
            return False

    def _evict(self, nodes: Nodes, name: str) -> str | None:
        pods = nodes.pods_to_evict(name)
        running = [pod for pod in pods if not pod.is_terminating]
        if not self._options.force:
            _refuse_unmanaged(pods)
        if protected := [pod for pod in running if not nodes.evict(pod)]:
            return f"the disruption budget of {listed(protected[:5])}"
        return f"{counted(len(pods), 'pod')} to end, such as {pods[0]}" if pods else None

    def _running_batch_jobs(self) -> str | None:
        count = int(self._transport.run(f"{survey_library()}batch_jobs").split()[-1])
        return counted(count, "running batch job") if count else None


def _refuse_unmanaged(pods: list[EvictablePod]) -> None:
    if unmanaged := [
        pod for pod in pods if not (pod.has_controller or pod.is_batch_job or pod.is_terminating)
    ]:
        raise RefusedError(
            f"nothing would start {listed(unmanaged[:5])} again elsewhere; delete them, or use --force"
        )


def _queued_jobs(nodes: Nodes, name: str) -> str | None:
    """The queue starts nothing on a cordoned node, and deletes each pod when its task has ended."""
    pods = nodes.pods_to_evict(name)
    _refuse_unmanaged(pods)
    jobs = [pod for pod in pods if pod.is_batch_job]
    return f"{counted(len(jobs), 'running batch job')}, such as {jobs[0]}" if jobs else None


def _readiness(nodes: Nodes, name: str, old_boot_id: str) -> str | None:
    try:
        state = nodes.state(name)
    except KubeError:
        # The host that is starting may be the API server's.
        return "the API server"
    return None if state.is_ready and state.boot_id != old_boot_id else f"the node {name} to be Ready"
