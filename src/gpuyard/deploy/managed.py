"""The queue on a cluster that a platform manages: its image, its place among the nodes, and its removal."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from gpuyard.bundle.contents import Bundle
from gpuyard.bundle.own_images import BASE_IMAGE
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


def public_image(spec: ClusterSpec) -> str:
    """Name the one image that the nodes pull from outside: the store runs it, and so do jobs by default."""
    registry, _, name = BASE_IMAGE.partition("/")
    if not (mirror := spec.mirrors.registries.get(registry)):
        return BASE_IMAGE
    url = urlsplit(mirror)
    return "/".join(filter(None, (url.netloc.rpartition("@")[2], url.path.strip("/"), name)))


class ManagedQueue:
    def __init__(
        self,
        cluster: ManagedCluster,
        spec: ClusterSpec,
        bundle: Bundle,
        kubeconfig: Path,
        leaving: Mapping[str, Pool],
    ) -> None:
        """`leaving` are pools that the spec no longer has. Their nodes go on working, but they don't grow."""
        self._cluster, self._bundle, self._kubeconfig = cluster, bundle, kubeconfig
        pools = {name: pool.model_copy(update={"max_nodes": None}) for name, pool in leaving.items()}
        self._provisioner = None if spec.queue.storage_class else cluster.disk_provisioner
        settings = spec.queue.model_copy(update={"storage_class": _OWN_CLASS} if self._provisioner else {})
        self._spec = spec.model_copy(update={"pools": pools | spec.pools, "queue": settings})
        self._tag = bundle.contents.gpuyard_image.rpartition(":")[2]

    @property
    def _server_nodes(self) -> dict[str, str]:
        labels = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
        return labels | ({POOL_LABEL: SYSTEM_POOL} if self._cluster.has_system_pool else {})

    @cached_property
    def _site(self) -> Site:
        table = getattr(self._spec, self._spec.platform)
        server: Json = {"nodeSelector": self._server_nodes}
        if isinstance(table, Firewall) and ANYWHERE not in table.allowed_sources:
            server["loadBalancerSourceRanges"] = table.allowed_sources
        return Site(
            self._kubeconfig,
            self._bundle.helm(),
            f"{REPOSITORY}:{self._tag}",
            public_image(self._spec),
            has_agent=self._cluster.has_agent,
            values=merged({"server": server}, self._cluster.chart_values()),
        )

    @cached_property
    def _store(self) -> ImageStore:
        keys = [] if POOL_LABEL in self._server_nodes else ["nvidia.com/gpu", *taint_keys(self._spec)]
        values = {
            "spec": self._spec.name,
            "storageClass": self._spec.queue.storage_class or "",
            "provisioner": self._provisioner or "",
            "program": store_program(),
            "image": public_image(self._spec),
            "port": PORT,
            "nodeSelector": self._server_nodes,
            "tolerations": [{"key": key, "operator": "Exists"} for key in dict.fromkeys(keys)],
        }
        return ImageStore(self._site.helm, self._kubeconfig, values)

    def plan(self) -> list[str]:
        changes = queue.plan(self._spec, self._site)
        if self._kubeconfig.exists():
            self._check_storage()
            if self._store.is_ready(self._tag):
                return changes
        return ["Serve gpuyard's image from a pod, with a disk of 20 GiB", *changes]

    def _check_storage(self) -> None:
        classes, wanted = StoreObjects(self._kubeconfig).storage_classes(), self._spec.queue.storage_class
        if not (self._provisioner or (wanted in classes if wanted else any(classes.values()))):
            lack = f"storage class {wanted}" if wanted else "default storage class"
            raise RefusedError(f"the cluster has no {lack}; name one in storage_class under [queue]")

    def archive(self) -> Path:
        """Build gpuyard's image, or take it from the bundle."""
        self._bundle.check(_ARCHITECTURE)
        return self._bundle.image(self._bundle.contents.gpuyard_image, _ARCHITECTURE)

    def install(self, say: Say) -> queue.Installed:
        self._store.install(self._tag, self.archive, say)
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
