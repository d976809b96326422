"""The Kubernetes objects of the installed chart: reading, awaiting and deleting them."""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

from lightkube import ApiError
from lightkube.resources.apps_v1 import DaemonSet, Deployment
from lightkube.resources.core_v1 import (
    Event,
    Namespace,
    Node,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
    Secret,
    Service,
)
from lightkube.types import PatchType

from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.retry import Retrier
from gpuyard.kube.client import KubeError, explained, open_client

RELEASE = NAMESPACE = "gpuyard"
SERVER = f"{RELEASE}-server"
DATABASE_SECRET = f"{RELEASE}-database"
JOBS_NAMESPACE = f"{RELEASE}-jobs"

_OF_RELEASE = {"app.kubernetes.io/instance": RELEASE}
_COMPONENT = "app.kubernetes.io/component"
_WAIT_S = 900
_SAY_AFTER_S = 20
# What an earlier revision left has gone by then, so such a pod is this one's.
_GIVE_UP_AFTER_S = 120
_HOPELESS = ("CrashLoopBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")


def _failing_to(action: str) -> AbstractContextManager[None]:
    return explained(action, "use an administrator's kubeconfig", missing="run `gpuyard up` again")


def wait_for(
    obstacle: Callable[[], str | None], say: Callable[[str], None], limit_s: float = _WAIT_S
) -> None:
    """Poll until `obstacle` names none. A long wait says what for."""
    said = reason = None
    for waited_s in Retrier(limit_s, longest_pause_s=0.5):
        try:
            if not (reason := obstacle()):
                return
        except KubeError as error:
            if not error.may_pass:
                raise
            reason = f"the API server ({error})"
        if waited_s > _GIVE_UP_AFTER_S and any(word in reason for word in _HOPELESS):
            break
        if waited_s > _SAY_AFTER_S and reason != said:
            say(f"waiting for {(said := reason)}")
    raise GpuyardError(f"gave up waiting for {reason}; put that right, and run the command again")


class Objects:
    def __init__(self, kubeconfig: Path) -> None:
        self._client: Any = open_client(kubeconfig)

    def _get(self, kind: type, name: str, namespace: str | None = NAMESPACE) -> Json | None:
        with _failing_to(f"read the {kind.__name__} {name}"):
            try:
                found: Json = self._client.get(kind, name, namespace=namespace).to_dict()
            except ApiError as error:
                if error.status.code != 404:
                    raise
                return None
        return found

    def _list(self, kind: type, **selection: object) -> list[Json]:
        with _failing_to(f"list each {kind.__name__}"):
            return [each.to_dict() for each in self._client.list(kind, **selection)]

    def _delete(self, kind: type, name: str, namespace: str | None = NAMESPACE) -> None:
        if self._get(kind, name, namespace):
            with _failing_to(f"delete the {kind.__name__} {name}"):
                self._client.delete(kind, name, namespace=namespace)

    def node_labels(self) -> dict[str, dict[str, str]]:
        return {each["metadata"]["name"]: each["metadata"].get("labels", {}) for each in self._list(Node)}

    def label(self, node: str, labels: Mapping[str, str | None]) -> None:
        """A value of None removes the label."""
        with _failing_to(f"label {node}"):
            self._client.patch(Node, node, {"metadata": {"labels": labels}}, patch_type=PatchType.MERGE)

    def claim(self) -> Json | None:
        return self._get(PersistentVolumeClaim, SERVER)

    def hasten_binding(self) -> None:
        """A claim that is made with its volume often misses it. It is tried again in 15 s, or on a change."""
        if (claim := self.claim()) and claim.get("status", {}).get("phase") == "Pending":
            change = {"metadata": {"annotations": {"gpuyard.io/awaited": "true"}}}
            with _failing_to(f"annotate the claim {SERVER}"):
                self._client.patch(PersistentVolumeClaim, SERVER, change, namespace=NAMESPACE)

    def volume_node(self) -> str | None:
        """The node that has the server's local volume."""
        volume = self._get(PersistentVolume, SERVER, None)
        return volume["metadata"].get("annotations", {}).get("gpuyard.io/node") if volume else None

    def is_whole(self, agents: int) -> bool:
        daemons = self._list(DaemonSet, namespace=NAMESPACE, labels=_OF_RELEASE)
        return len(daemons) == agents and all(self._get(kind, SERVER) for kind in (Deployment, Service))

    def certificate(self) -> str:
        if not (secret := self._get(Secret, f"{SERVER}-tls")):
            raise GpuyardError(f"the Secret {SERVER}-tls is gone; `helm uninstall` the release, and run `up`")
        return base64.b64decode(secret["data"]["tls.crt"]).decode()

    def balancer_address(self) -> str | None:
        status = (self._get(Service, SERVER) or {}).get("status", {})
        entries = status.get("loadBalancer", {}).get("ingress", ())
        return next((each.get("hostname") or each.get("ip") for each in entries), None)

    def balancer_obstacle(self) -> str | None:
        return None if self.balancer_address() else f"the load balancer's address{self._warning(SERVER)}"

    def _pods(self, component: str) -> list[Json]:
        pods = self._list(Pod, namespace=NAMESPACE, labels={**_OF_RELEASE, _COMPONENT: component})
        return [each for each in pods if "deletionTimestamp" not in each["metadata"]]

    def server_pod(self) -> str | None:
        """The pod that the Service leads to. A standby is ready too."""
        selector = self._selector()
        serving = (
            each for each in self._pods("server") if selector.items() <= each["metadata"]["labels"].items()
        )
        return next((each["metadata"]["name"] for each in serving if _is_ready(each)), None)

    def uses_postgresql(self) -> bool:
        return "gpuyard.io/leader" in self._selector()

    def _selector(self) -> Json:
        return dict((self._get(Service, SERVER) or {}).get("spec", {}).get("selector", {}))

    def database_password(self) -> str | None:
        stored = (self._get(Secret, DATABASE_SECRET) or {}).get("data", {}).get("password")
        return base64.b64decode(stored).decode(errors="replace") if stored else None

    def save_database_password(self, password: str) -> None:
        """Outside the release, so that Helm's history never has it."""
        secret = {"metadata": {"name": DATABASE_SECRET}, "stringData": {"password": password}}
        with _failing_to(f"write the Secret {DATABASE_SECRET}"):
            if not self._get(Namespace, NAMESPACE, None):
                self._client.create(Namespace.from_dict({"metadata": {"name": NAMESPACE}}))
            self._client.apply(
                Secret.from_dict(secret), namespace=NAMESPACE, field_manager=RELEASE, force=True
            )

    def delete_database_password(self) -> None:
        self._delete(Secret, DATABASE_SECRET)

    def server_obstacle(self) -> str | None:
        deployment = self._get(Deployment, SERVER) or {}
        status = deployment.get("status", {})
        is_current = _is_observed(deployment) and status.get("updatedReplicas") == status.get("replicas")
        if is_current and status.get("availableReplicas") and self.server_pod():
            return None
        causes = (self._cause(each) for each in self._pods("server") if not _is_ready(each))
        return f"the queue's server{next(causes, '')}"

    def agent_obstacle(self) -> str | None:
        """A node that is down is not waited for, although it can hold up the update of the others."""
        down = {each["metadata"]["name"] for each in self._list(Node) if not _is_ready(each)}
        for pod in self._pods("agent"):
            if not _is_ready(pod) and (node := pod["spec"].get("nodeName")) not in down:
                return f"the agent on {node or 'a node'}{self._cause(pod)}"
        for daemons in self._list(DaemonSet, namespace=NAMESPACE, labels=_OF_RELEASE):
            status = daemons.get("status", {})
            done = min(status.get("updatedNumberScheduled", 0), status.get("numberReady", 0))
            if not _is_observed(daemons) or (done < status["desiredNumberScheduled"] and not down):
                return f"the agents{self._warning(daemons['metadata']['name'])}"
        return None

    def has_old_agents(self) -> bool:
        statuses = (each["status"] for each in self._list(DaemonSet, namespace=NAMESPACE, labels=_OF_RELEASE))
        return any(
            each.get("updatedNumberScheduled", 0) < each["desiredNumberScheduled"] for each in statuses
        )

    def _cause(self, pod: Json) -> str:
        status = pod.get("status", {})
        for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
            waiting = container.get("state", {}).get("waiting", {})
            log = container.get("lastState", {}).get("terminated", {}).get("message", "").strip()
            if detail := log.rpartition("\n")[2] or waiting.get("message"):
                return f" ({waiting.get('reason', 'restarted')}: {detail})"
        unscheduled = (each for each in status.get("conditions", ()) if each.get("reason") == "Unschedulable")
        if reason := next(unscheduled, None):
            return self._warning(SERVER) or f" ({reason.get('message')})"
        return self._warning(pod["metadata"]["name"])

    def _warning(self, name: str) -> str:
        events = self._list(Event, namespace=NAMESPACE, fields={"involvedObject.name": name})
        messages = [
            each.get("message")
            for each in events
            if each.get("type") == "Warning" or each.get("reason") == "FailedBinding"
        ]
        return f" ({messages[-1]})" if messages else ""

    def run_in_server(
        self, *arguments: str, source: IO[bytes] | None = None, output: IO[bytes] | None = None
    ) -> tuple[bytes, list[str]]:
        """Run a command of gpuyard beside the server, with all rights. Return its output and messages."""
        if not (pod := self.server_pod()):
            raise GpuyardError("the queue's server is not running; `gpuyard up` says why")
        with _failing_to(f"run `gpuyard {arguments[0]}` in {pod}"):
            done = self._client.exec(
                pod,
                namespace=NAMESPACE,
                container="server",
                command=["gpuyard", *arguments],
                stdin=source,
                stdout=output or True,
                stderr=True,
                decode=None,
                timeout=_WAIT_S,
            )
        messages = [
            line.removeprefix("gpuyard: ") for line in done.stderr.decode(errors="replace").splitlines()
        ]
        if done.exit_code:
            raise GpuyardError(messages[-1] if messages else f"`gpuyard {arguments[0]}` was killed in {pod}")
        return done.stdout or b"", messages

    def restart_server(self) -> None:
        for pod in self._pods("server"):
            self._delete(Pod, pod["metadata"]["name"])

    def delete_jobs(self) -> None:
        """Delete the jobs' namespace if the chart made it, and a site has no volume claims there."""
        namespace = self._get(Namespace, JOBS_NAMESPACE, None)
        if not (namespace and _OF_RELEASE.items() <= namespace["metadata"].get("labels", {}).items()):
            return
        if not self._list(PersistentVolumeClaim, namespace=JOBS_NAMESPACE):
            self._delete(Namespace, JOBS_NAMESPACE, None)
            return
        for pod in self._list(Pod, namespace=JOBS_NAMESPACE):
            self._delete(Pod, pod["metadata"]["name"], JOBS_NAMESPACE)

    def has_volume_of(self, spec_name: str) -> bool:
        volumes = (self.claim(), self._get(PersistentVolume, SERVER, None))
        return any(
            each and each["metadata"].get("annotations", {}).get("gpuyard.io/spec") == spec_name
            for each in volumes
        )

    def delete_volume(self, with_server: bool = False) -> None:
        if with_server:
            self._delete(Deployment, SERVER)
        self._delete(PersistentVolumeClaim, SERVER)
        self._delete(PersistentVolume, SERVER, None)

    def volume_obstacle(self) -> str | None:
        return next(self._volumes_left(), None)

    def _volumes_left(self) -> Iterator[str]:
        if self.claim():
            yield "the server to let go of its volume"
        for volume in self._list(PersistentVolume):
            name, spec = volume["metadata"]["name"], volume["spec"]
            claim = spec.get("claimRef", {})
            is_going = name == SERVER or spec.get("persistentVolumeReclaimPolicy") == "Delete"
            if is_going and (claim.get("namespace"), claim.get("name")) == (NAMESPACE, SERVER):
                yield f"the volume {name} to be deleted"

    def removal_obstacle(self) -> str | None:
        if self._get(Service, SERVER):
            return "the load balancer to be deleted"
        jobs = self._get(Namespace, JOBS_NAMESPACE, None)
        return (
            "the jobs to end" if jobs and "deletionTimestamp" in jobs["metadata"] else self.volume_obstacle()
        )


def _is_ready(stored: Json) -> bool:
    conditions = stored.get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def _is_observed(stored: Json) -> bool:
    return (
        bool(stored)
        and stored.get("status", {}).get("observedGeneration", 0) >= stored["metadata"]["generation"]
    )
