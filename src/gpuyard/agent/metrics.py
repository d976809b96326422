"""Serves the node's GPUs as Prometheus metrics, together with the agent's probes."""

import hmac
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from ipaddress import ip_address
from pathlib import Path
from threading import Thread
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuyard.agent.offer import Offer
from gpuyard.common.errors import GpuyardError
from gpuyard.common.units import MIB
from gpuyard.hardware.inventory import Gpu
from gpuyard.spec.agent import parse_listen

_GPU_LABELS = ("address", "uuid", "vendor", "model")
_HOLDER_LABELS = ("namespace", "pod", "container")


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


_READINGS: dict[str, tuple[str, Callable[[Gpu], float | None]]] = {
    "utilization_ratio": (
        "How much of the time it is busy.",
        lambda gpu: _scaled(gpu.view.load.busy_percent, 0.01),
    ),
    "memory_used_bytes": ("Its memory in use.", lambda gpu: _scaled(gpu.view.load.memory_used_mib, MIB)),
    "memory_total_bytes": ("All its memory.", lambda gpu: _scaled(gpu.memory_mib, MIB)),
    "temperature_celsius": ("Its temperature.", lambda gpu: gpu.view.load.temperature_c),
    "power_watts": ("The power that it draws.", lambda gpu: gpu.view.load.power_w),
    "healthy": ("1 unless it has a fault or is disabled.", lambda gpu: not gpu.faults),
}


class GpuMetrics(Collector):
    def __init__(self, offer: Callable[[], Offer]) -> None:
        self._offer = offer

    def collect(self) -> Iterator[Metric]:
        offer = self._offer()
        for name, (meaning, read) in _READINGS.items():
            family = GaugeMetricFamily(f"gpuyard_gpu_{name}", meaning, labels=(*_GPU_LABELS, *_HOLDER_LABELS))
            for gpu in offer.health.gpus:
                # A reading that the GPU does not give is left out, never zero.
                if (value := read(gpu)) is None:
                    continue
                holders = {
                    (each.namespace, each.pod, each.container) for each in offer.holdings.get(gpu.id, ())
                }
                for holder in sorted(holders or {("", "", "")}):
                    family.add_metric((gpu.id, gpu.view.uuid or "", gpu.vendor, gpu.label, *holder), value)
            yield family
        faults = GaugeMetricFamily(
            "gpuyard_gpu_fault",
            "1 for each kind of fault that a GPU has.",
            labels=("address", "model", "kind"),
        )
        for address, (model, gpu_faults) in offer.health.faults.items():
            for kind in sorted({fault.kind for fault in gpu_faults}):
                faults.add_metric((address, model, kind), 1)
        yield faults
        repairs = CounterMetricFamily("gpuyard_repair_events", "Steps of repairs.", labels=("event",))
        for event, count in offer.health.repair_events.items():
            repairs.add_metric((event,), count)
        yield repairs
        devices = GaugeMetricFamily(
            "gpuyard_devices", "Devices by resource, held ones too.", labels=("resource", "state")
        )
        for resource in sorted({each.resource for each in offer.devices}):
            withheld = [bool(each.withheld) for each in offer.devices if each.resource == resource]
            devices.add_metric((resource, "offered"), withheld.count(False))
            devices.add_metric((resource, "withheld"), withheld.count(True))
        yield devices
        yield GaugeMetricFamily(
            "gpuyard_reading_timestamp_seconds",
            "When the GPUs were last read.",
            offer.reading.scan.started_at,
        )


def _refusal(request: WSGIEnvironment, token_file: str | None) -> str | None:
    """Return why the caller may not read the metrics, which name the pods that hold GPUs."""
    if not token_file:
        is_local = ip_address(request["REMOTE_ADDR"].removeprefix("::ffff:")).is_loopback
        return None if is_local else "give the agent --metrics-token-file, and send that token"
    try:
        # It is read each time, so that a new token needs no restart.
        token = Path(token_file).read_bytes().strip()
    except OSError as error:
        return f"the agent can't read its --metrics-token-file: {error.strerror}"
    scheme, _, sent = request.get("HTTP_AUTHORIZATION", "").partition(" ")
    if token and scheme.lower() == "bearer" and hmac.compare_digest(sent.strip().encode("latin-1"), token):
        return None
    return "send the token in the agent's --metrics-token-file as `Authorization: Bearer TOKEN`"


def serve(
    listen: str,
    metrics: Collector,
    probes: Mapping[str, Callable[[], str | None]],
    token_file: str | None = None,
    *more_metrics: Collector,
) -> Thread:
    """Serve /metrics and the probes' paths in a thread. A probe returns what is wrong, if anything."""
    registry = CollectorRegistry()
    for collector in (metrics, *more_metrics):
        registry.register(collector)

    def app(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path, headers = request["PATH_INFO"], [("Content-Type", "text/plain; charset=utf-8")]
        if path == "/metrics":
            if not (refusal := _refusal(request, token_file)):
                return list(make_wsgi_app(registry)(request, respond))
            status, text = "401 Unauthorized", refusal
            headers.append(("WWW-Authenticate", "Bearer"))
        elif path not in probes:
            status, text = "404 Not Found", f"there are /metrics, {', '.join(probes)}"
        elif problem := probes[path]():
            status, text = "503 Service Unavailable", problem
        else:
            status, text = "200 OK", "ok"
        respond(status, headers)
        return [f"{text}\n".encode()]

    host, port = parse_listen(listen) or ("", 0)
    if not host and socket.has_dualstack_ipv6():
        host = "::"
    try:
        server, thread = start_http_server(
            port, host if ":" in host else socket.gethostbyname(host), registry
        )
    except OSError as error:
        raise GpuyardError(f"can't listen on {listen}: {error.strerror}; choose another address") from error
    server.set_app(app)
    return thread
