"""The Kubernetes objects of the image store."""

from typing import IO

from lightkube.resources.apps_v1 import Deployment
from lightkube.resources.core_v1 import Node, PersistentVolume, PersistentVolumeClaim, Pod
from lightkube.resources.storage_v1 import StorageClass

from gpuyard.common.json_types import Json
from gpuyard.deploy.objects import NAMESPACE, Objects
from gpuyard.kube.client import explained

RELEASE = "gpuyard-images"

_UPLOAD_S = 3600
_DEFAULT_MARKS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)


class StoreObjects(Objects):
    def storage_classes(self) -> dict[str, bool]:
        """For each storage class, whether it is the default."""
        found = (each["metadata"] for each in self._list(StorageClass))
        return {
            each["name"]: "true" in map(each.get("annotations", {}).get, _DEFAULT_MARKS) for each in found
        }

    def _own_pods(self, component: str) -> list[Json]:
        labels = {"app.kubernetes.io/instance": RELEASE, "app.kubernetes.io/component": component}
        pods = self._list(Pod, namespace=NAMESPACE, labels=labels)
        return [each for each in pods if "deletionTimestamp" not in each["metadata"]]

    def pod_obstacle(self, component: str, subject: str) -> str | None:
        """Say why a component's pods are not ready. One on a node that is down does not count."""
        down = {each["metadata"]["name"] for each in self._list(Node) if not _is_ready(each)}
        pods = [each for each in self._own_pods(component) if each["spec"].get("nodeName") not in down]
        causes = (self._cause(each) or self._warning(RELEASE) for each in pods if not _is_ready(each))
        cause = next(causes, None if pods else self._warning(RELEASE))
        return None if cause is None else subject + cause

    def try_in_store(self, command: list[str], stdin: IO[bytes] | None) -> str | None:
        """Run a command in the store's pod, and return why it failed, if it did."""
        if not (pod := next(filter(_is_ready, self._own_pods("store")), None)):
            return "the store is not running"
        with explained(
            "reach the store of gpuyard's image", "use an administrator's kubeconfig", "try again"
        ):
            done = self._client.exec(
                pod["metadata"]["name"],
                namespace=NAMESPACE,
                command=command,
                stdin=stdin,
                stderr=True,
                timeout=_UPLOAD_S,
            )
        return str(done.stderr.strip().rpartition("\n")[2]) if done.exit_code else None

    def delete_disk(self) -> None:
        self._delete(Deployment, RELEASE)
        self._delete(PersistentVolumeClaim, RELEASE)

    def disk_obstacle(self) -> str | None:
        volumes = (each["spec"] for each in self._list(PersistentVolume))
        claims = (
            each.get("claimRef", {}) for each in volumes if each["persistentVolumeReclaimPolicy"] == "Delete"
        )
        is_left = any((each.get("namespace"), each.get("name")) == (NAMESPACE, RELEASE) for each in claims)
        return (
            "the image store's disk to be deleted"
            if is_left or self._get(PersistentVolumeClaim, RELEASE)
            else None
        )


def _is_ready(stored: Json) -> bool:
    conditions = stored.get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
