"""The queue on a cluster that a platform manages: its image, its place among the nodes, and its removal."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

from gpuyard.bundle.contents import Bundle
from gpuyard.bundle.own_images import BASE_IMAGE
from gpuyard.bundle.registry import push_image
from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.labels import POOL_LABEL
from gpuyard.deploy import queue
from gpuyard.deploy.image_store import PORT, REPOSITORY, ImageStore, store_program
from gpuyard.deploy.settings import taint_keys
from gpuyard.deploy.site import Site
from gpuyard.deploy.store_objects import StoreObjects
from gpuyard.platforms.infrastructure import SYSTEM_POOL, ManagedCluster
from gpuyard.platforms.tkgi.values import merged
from gpuyard.spec.access import ANYWHERE, Firewall
from gpuyard.spec.schema import ClusterSpec, Pool

Say = Callable[[str], None]

_ARCHITECTURE = "x86_64"
_OWN_CLASS = "gpuyard"


class ManagedQueue:
    def __init__(
        self,
        cluster: ManagedCluster,
        spec: ClusterSpec,
        bundle: Bundle,
        kubeconfig: Path,
        leaving: Mapping[str, Pool] = {},
    ) -> None:
        """`leaving` are pools that the spec no longer has. Their nodes go on working, and get no company."""
        self._cluster, self._bundle, self._kubeconfig = cluster, bundle, kubeconfig
        self._table = getattr(spec, spec.platform)
        pools = {
            name: pool.model_copy(update={"max_nodes": None}) for name, pool in leaving.items()
        } | spec.pools
        self._provisioner = None if spec.queue.storage_class else cluster.disk_provisioner
        settings = spec.queue.model_copy(update={"storage_class": _OWN_CLASS} if self._provisioner else {})
        self._spec = spec.model_copy(update={"pools": pools, "queue": settings})
        self._tag = bundle.contents.gpuyard_image.rpartition(":")[2]

    @property
    def _server_nodes(self) -> dict[str, str]:
        has_system_pool = self._cluster.is_own and SYSTEM_POOL in self._spec.pools
        return {"kubernetes.io/arch": "amd64", **({POOL_LABEL: SYSTEM_POOL} if has_system_pool else {})}

    def _pushed_name(self, image: str) -> str:
        return f"{self._table.image_registry}/{image.removeprefix('localhost/')}"

    @cached_property
    def _site(self) -> Site:
        contents, server = self._bundle.contents, {"nodeSelector": self._server_nodes}
        sources = self._table.allowed_sources if isinstance(self._table, Firewall) else [ANYWHERE]
        balancer = {} if ANYWHERE in sources else {"loadBalancerSourceRanges": sources}
        is_pushed = bool(self._table.image_registry)
        return Site(
            self._kubeconfig,
            self._bundle.helm(),
            self._pushed_name(contents.gpuyard_image) if is_pushed else f"{REPOSITORY}:{self._tag}",
            self._pushed_name(contents.job_image) if is_pushed else BASE_IMAGE,
            has_agent=self._cluster.has_agent,
            values=merged({"server": server | balancer}, self._cluster.chart_values()),
        )

    @cached_property
    def _store(self) -> ImageStore:
        values: Json = {
            "spec": self._spec.name,
            "storageClass": self._spec.queue.storage_class or "",
            "provisioner": self._provisioner or "",
        }
        if self._table.image_registry:
            # A new tag is how a later `up` knows that it has to push again.
            values["pushed"] = [self._site.image, self._site.job_image]
        else:
            keys = [] if POOL_LABEL in self._server_nodes else ["nvidia.com/gpu", *taint_keys(self._spec)]
            values |= {
                "program": store_program(),
                "image": BASE_IMAGE,
                "port": PORT,
                "storeNodes": {"kubernetes.io/os": "linux", **self._server_nodes},
                "relayNodes": {
                    "kubernetes.io/os": "linux",
                    **({} if self._cluster.has_agent else self._server_nodes),
                },
                "tolerations": [{"key": key, "operator": "Exists"} for key in dict.fromkeys(keys)],
            }
        return ImageStore(self._site.helm, self._kubeconfig, values)

    def plan(self) -> list[str]:
        changes = queue.plan(self._spec, self._site)
        if self._kubeconfig.exists():
            self._check_storage()
            if self._store.is_ready(self._tag):
                return changes
        registry = self._table.image_registry
        step = (
            f"Push gpuyard's images to {registry}"
            if registry
            else "Serve gpuyard's image from a pod, with a disk of 20 GiB"
        )
        return [step, *changes]

    def _check_storage(self) -> None:
        classes, wanted = StoreObjects(self._kubeconfig).storage_classes(), self._spec.queue.storage_class
        if self._provisioner or (wanted in classes if wanted else any(classes.values())):
            return
        lack = f"storage class {wanted}" if wanted else "default storage class"
        raise RefusedError(
            f"the cluster has no {lack} for the queue's disk; name one in storage_class under [queue]"
        )

    def fetch(self) -> None:
        """Have all that the installation needs on this machine."""
        self._bundle.check(_ARCHITECTURE)
        self._bundle.image(self._bundle.contents.gpuyard_image, _ARCHITECTURE)

    def install(self, say: Say) -> queue.Installed:
        contents = self._bundle.contents
        if self._table.image_registry and not self._store.is_ready(self._tag):
            for name in (contents.gpuyard_image, contents.job_image):
                say(f"pushing {self._pushed_name(name)}")
                push_image(self._bundle.image(name, _ARCHITECTURE), self._pushed_name(name), None)
        self._store.install(self._tag, lambda: self._bundle.image(contents.gpuyard_image, _ARCHITECTURE), say)
        return queue.install(self._spec, self._site, say)

    def plan_removal(self) -> list[str]:
        """`up` installs the store first and `down` removes it last, so without it no queue is the spec's."""
        if self._store.owner() != self._spec.name:
            return []
        return [
            *queue.plan_removal(self._spec, self._site),
            "Remove the store of gpuyard's image, and its disk",
        ]

    def remove(self, say: Say) -> None:
        queue.remove(self._spec, self._site, say)
        self._store.remove(say)
