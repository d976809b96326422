"""The agent's main loop: it works out what to offer from the latest scan, and tells the kubelet."""

import logging
import os
import signal
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuyard.agent import metrics, rpc, runtime
from gpuyard.agent.claims import ClaimStore
from gpuyard.agent.conditions import conditions
from gpuyard.agent.dcgm_metrics import DcgmMetrics
from gpuyard.agent.dra import DraPlugin
from gpuyard.agent.gpu_checks import GpuChecks
from gpuyard.agent.kubelet import Holding, Kubelet
from gpuyard.agent.load import LoadReporter
from gpuyard.agent.notices import Notices
from gpuyard.agent.offer import Offer, decide, poll_health
from gpuyard.agent.plugins import DevicePlugins
from gpuyard.agent.publisher import Publisher
from gpuyard.agent.scanner import Scanner
from gpuyard.common import paths
from gpuyard.common.errors import GpuyardError
from gpuyard.common.files import try_lock
from gpuyard.common.text import listed
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.record import state_folder
from gpuyard.kube.client import KubeError, open_client
from gpuyard.kube.gpu_checks import CHECKED
from gpuyard.spec.agent import AgentSettings
from gpuyard.spec.agent_file import read_settings

log = logging.getLogger(__name__)

_STEP_S = 0.5
_ASK_KUBELET_S = 10
_STUCK_S = 120
_FIXED_AT_START = ("kubelet_dir", "listen", "metrics_token_file", "cdi_dir")


@dataclass(frozen=True)
class Options:
    node: str
    kubeconfig: Path | None
    config: Path | None
    snapshot: str | None
    settings: Mapping[str, object]
    """The settings from the command line, which override those in the file."""


class _Agent:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._is_stopping = False
        self._config_identity = self._last_step_identity = rpc.identity(self._config_file)
        self._settings = settings = self._read_settings()
        self._notices = notices = Notices(lambda: self._publisher.wake.set())
        client = open_client(options.kubeconfig)
        self._publisher = Publisher(client, options.node, bool(options.snapshot), notices)
        self._scanner = Scanner(options.snapshot, settings, notices)
        state = state_folder(options.snapshot)
        # One lock serves snapshots too, since they would share the node's kubelet.
        lock_file = state_folder(None) / f"agent-{options.node}.lock"
        is_reachable = self._reach_cluster(has_run_here=os.path.exists(lock_file))
        self._lock = _take_lock(lock_file, notices)
        self._scanner.prepare()
        xid_rules = settings.ignored_xids, settings.fatal_xids
        self._health = HealthMonitor(
            options.snapshot, self._scanner.latest.scan, self._scanner.wake.set, xid_rules
        )
        self._kubelet = Kubelet(Path(settings.kubelet_dir))
        self._load = LoadReporter(
            client, self._publisher.node, Kubelet(self._kubelet.folder), options.snapshot, notices
        )
        self._checks = GpuChecks(bool(options.snapshot), self._publisher.node.condition(CHECKED))
        self._publisher.checked = self._checks.condition
        self._plugins = DevicePlugins(self._kubelet, notices)
        store = ClaimStore(state / "claims.json")
        self._dra = DraPlugin(
            options.node, self._publisher.dra, self._kubelet, store, notices, lambda: self._offer
        )
        self._asked_kubelet_at = self._stepped_at = time.monotonic()
        self._inputs: object = None
        self._ask_kubelet()
        self._offer = self._decide()
        if is_reachable:
            self._publisher.label(self._offer)

    @property
    def _config_file(self) -> Path:
        return self._options.config or Path(paths.AGENT_CONFIG)

    def _read_settings(self) -> AgentSettings:
        is_there = self._options.config or os.path.exists(self._config_file)
        return read_settings(self._config_file if is_there else None, self._options.settings)

    def _reach_cluster(self, has_run_here: bool) -> bool:
        """Return whether the API server answers. An outage stops only a first start, as a likely mistake."""
        try:
            self._publisher.node.read()
        except KubeError as error:
            if not has_run_here or not error.may_pass:
                raise
            return False
        return True

    def _reload(self) -> None:
        identity = rpc.identity(self._config_file)
        # A file that is being saved may be empty, which is valid. So it must stay the same for a step.
        is_stable, self._last_step_identity = identity == self._last_step_identity, identity
        if identity == self._config_identity or not is_stable:
            return
        self._config_identity = identity
        try:
            new = self._read_settings()
        except GpuyardError as error:
            self._notices.warn("config", f"the last good settings stay: {error}")
            return
        kept = {key: getattr(self._settings, key) for key in _FIXED_AT_START}
        waiting = [key for key, value in kept.items() if getattr(new, key) != value]
        self._notices.warn("config", f"a change of {listed(waiting)} needs a restart" if waiting else None)
        if (new := new.model_copy(update=kept)) != self._settings:
            log.info("the settings have changed")
            self._settings = self._scanner.settings = new
            self._ask_kubelet()
        self._scanner.wake.set()

    def _ask_kubelet(self) -> None:
        self._asked_kubelet_at = time.monotonic()
        listed_by_kubelet = self._kubelet.holdings()
        known = {(each.resource, each.device_id) for each in listed_by_kubelet}
        claimed: list[Holding] = []
        with self._notices.trying("claims"):
            claimed = [each for each in self._dra.holdings() if (each.resource, each.device_id) not in known]
        self._holdings = (*listed_by_kubelet, *claimed)
        self._other_plugins = self._kubelet.other_plugins(self._plugins.listed_ids)

    def _decide(self) -> Offer:
        reading = self._scanner.latest
        health = poll_health(self._health, reading, self._settings)
        self._notices.warn_of_all("health", self._health.warnings)
        inputs = (self._settings, reading, health, self._holdings, self._other_plugins)
        if inputs == self._inputs:
            return self._offer
        self._inputs = inputs
        offer = decide(*inputs)
        self._plugins.update(offer)
        self._report(offer)
        return offer

    def _report(self, offer: Offer) -> None:
        for gpu in offer.health.gpus:
            devices = [each for each in offer.devices if each.unit.gpu is gpu]
            if reason := next((each.withheld for each in devices if each.withheld), None):
                state = f"not offered: {reason}"
            else:
                state = f"offered as {listed(dict.fromkeys(each.resource for each in devices))}"
            self._notices.say(gpu.id, f"{gpu.label} at {gpu.id} is {state}")
        self._notices.say("reading", offer.reading.stale_reason)
        names = (each.unit.dra_name for each in offer.available)
        problem = next(filter(None, map(offer.reading.cdi.problems.get, names)), None)
        fallback = "pods get device nodes without CDI, and NVIDIA's libraries only under NVIDIA's runtime"
        self._notices.warn("cdi", problem and f"{fallback}: {problem}")

    def _needs_dra(self) -> bool:
        return self._settings.mode == "dra" and bool(self._offer.devices)

    def _is_registered(self) -> bool:
        return self._plugins.are_registered and (self._publisher.is_dra_registered or not self._needs_dra())

    def _step(self) -> None:
        self._stepped_at = now = time.monotonic()
        self._reload()
        is_due = now > self._asked_kubelet_at + min(_ASK_KUBELET_S, self._settings.interval)
        is_due |= self._kubelet.is_admitting
        # The agent looks for other plugins before each registration, and for pods before a repair.
        if is_due or not self._plugins.are_registered or self._publisher.repairs.is_waiting:
            self._ask_kubelet()
        self._checks.conclude(self._health)
        before, self._offer = self._offer, self._decide()
        self._checks.start_due(self._offer)
        if self._checks.condition != self._publisher.checked:
            self._publisher.checked = self._checks.condition
            self._publisher.wake.set()
        if self._scanned_before_the_runtime_started():
            self._scanner.wake.set()
        else:
            self._plugins.register()
        with self._notices.trying("serving dra"):
            self._dra.keep_serving(self._needs_dra())
        has_news = self._publisher.repairs.update(self._health, self._offer)
        if self._publisher.is_dra_registered != self._dra.is_registered:
            self._publisher.is_dra_registered, has_news = self._dra.is_registered, True
        if has_news or (self._offer is not before and _published(self._offer) != _published(before)):
            self._publisher.wake.set()

    def _scanned_before_the_runtime_started(self) -> bool:
        """After a reboot the agent may start first. Without a new scan, returning pods would lack CDI."""
        reading = self._offer.reading
        return (
            runtime.UNKNOWN.cdi_problem in reading.cdi.problems.values()
            and not reading.stale_reason
            and reading.scan.started_at < self._kubelet.started_at <= time.time()
        )

    def _liveness(self) -> str | None:
        return "the agent's loop is stuck" if time.monotonic() > self._stepped_at + _STUCK_S else None

    def _readiness(self) -> str | None:
        """A failed GPU leaves the agent ready, or one bad card would halt the DaemonSet's upgrade."""
        if not self._is_registered():
            return "the kubelet has not registered the agent"
        return None if self._publisher.is_current else "the API server has not been told of the GPUs"

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_config_identity", (-1, -1)))
        publish = partial(self._publisher.run, lambda: self._offer, self._is_registered)
        report_load = partial(self._load.run, lambda: self._offer)
        threads = [
            threading.Thread(target=work, daemon=True)
            for work in (self._scanner.run, publish, self._publisher.watch_slices, report_load)
        ]
        threads.append(threading.Thread(target=self._publisher.repairs.watch_turns, daemon=True))
        for thread in threads:
            thread.start()
        if self._settings.listen:
            probes = {"/healthz": self._liveness, "/readyz": self._readiness}
            collector, token_file = metrics.GpuMetrics(lambda: self._offer), self._settings.metrics_token_file
            dcgm = DcgmMetrics(
                self._options.node, lambda: self._offer, lambda: self._load.samples, self._health
            )
            threads.append(metrics.serve(self._settings.listen, collector, probes, token_file, dcgm))
        try:
            while not self._is_stopping:
                if not all(thread.is_alive() for thread in threads):
                    raise GpuyardError("a part of the agent has stopped after the error above; restart it")
                self._step()
                time.sleep(_STEP_S)
        finally:
            self._plugins.stop()
            self._dra.stop()


def _published(offer: Offer) -> object:
    """Return the parts of an offer that the API server is told of. A GPU's load is not compared."""
    return offer.settings, offer.devices, offer.reading.scan.inventory.gpus, conditions(offer)


def _take_lock(file: Path, notices: Notices) -> int | None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(file, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        notices.say("lock", f"can't keep state in {file.parent}: {error.strerror}; run the agent as root")
        return None
    if not try_lock(descriptor):
        raise GpuyardError(
            "another gpuyard agent serves this node, and two would hand out each GPU twice; stop it first"
        )
    return descriptor


def run_agent(options: Options) -> None:
    """Run until SIGINT or SIGTERM. What it has published stays, so that a restart disturbs no pod."""
    _Agent(options).run()
