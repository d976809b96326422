"""The manifests of the pods and claims that the server creates."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpuyard.batch.config.kubernetes import KubernetesConfig, SharedVolume
from gpuyard.batch.state.attempt import Attempt
from gpuyard.common.errors import ForbiddenError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.jobs.folders import is_below
from gpuyard.kube.names import DRA_DRIVER
from gpuyard.runners.kubernetes.nodes.gpus import Offer
from gpuyard.runners.kubernetes.nodes.host import Host
from gpuyard.runners.kubernetes.nodes.platform_labels import driver_folder
from gpuyard.runners.kubernetes.worker.kit import SCRATCH, SECRET_FOLDER, WORK_FOLDER, secret_items
from gpuyard.runners.task import TaskCommand
from gpuyard.scheduler.nodes import Grant

JOB_LABEL = "gpuyard.io/job"
DEMAND_LABEL = "gpuyard.io/demand"
DEMAND_CLASS = "gpuyard-demand"

HOSTS_FILE = f"{SCRATCH}/hosts"
"""The pods of a gang have this as their /etc/hosts, so that their nodes' names can lead to them."""
DRIVER_VARIABLE = "GPUYARD_DRIVER_FOLDER"
"""It names a folder whose `bin` and `lib64` a task needs on its search paths."""

_NOBODY = 65534
# The server ends a job's processes itself. After its grace it needs a moment to fetch the last output.
_FETCH_S = 10
# A node that comes back still has its jobs, and they could not run elsewhere before it is fenced anyway.
_STAY_ON_LOST_NODE = [
    {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute"}
    for key in ("not-ready", "unreachable")
]


def host_mounts(volumes: Iterable[str], settings: KubernetesConfig) -> list[SharedVolume]:
    """Parse a job's HOST[:CONTAINER[:OPTIONS]]. Subfolders are refused, because they could be links."""
    mounts = []
    for volume in volumes:
        source, target, options, *_ = (*volume.split(":", 2), "", "")
        source, target = posixpath.normpath(source), posixpath.normpath(target or source)
        if source not in settings.host_paths:
            allowed = f"only {listed(settings.host_paths)}" if settings.host_paths else "no path of a node"
            raise ForbiddenError(f"{source} can't be mounted: host_paths in [kubernetes] allows {allowed}")
        if not target.startswith("/") or not target.isprintable():
            raise RefusedError(f"{volume}: give an absolute path to mount it at")
        mounts.append(SharedVolume(path=target, host_path=source, read_only="ro" in options.split(",")))
    return mounts


def claim_manifest(offers: Sequence[Offer]) -> Json:
    """Request these very devices, or any of their class if they have no identity."""
    requests, gpu = [], f"device.attributes[{json.dumps(DRA_DRIVER)}]"
    for number, offer in enumerate(offers):
        test = " && ".join(f"{gpu}.{key} == {json.dumps(value)}" for key, value in offer.identity) or "true"
        exactly = {"deviceClassName": offer.device_class, "selectors": [{"cel": {"expression": test}}]}
        requests.append({"name": f"gpu{number}", "exactly": exactly})
    return {"spec": {"devices": {"requests": requests}}}


def host_name(node: str) -> str:
    """The host name of a job's pod on this node."""
    return re.sub(r"[^a-z0-9]+", "-", node.partition(".")[0])[:63].strip("-")


def _base_spec(
    settings: KubernetesConfig,
    image: str,
    millicores: int,
    grant: Grant,
    limits: Mapping[str, object],
    claim: str | None,
) -> Json:
    requests = {"cpu": f"{millicores}m", **({"memory": f"{grant.memory_mib}Mi"} if grant.memory_mib else {})}
    tolerations = [{"key": key, "operator": "Exists"} for key in settings.tolerations]
    container = {
        "name": "job",
        "image": image,
        "imagePullPolicy": settings.image_pull_policy,
        # Nothing closes this input, so a shell can wait on it without any other program.
        "stdin": True,
        "resources": {"requests": requests, "limits": limits, "claims": [{"name": "gpu"}] if claim else None},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "containers": [container],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": claim}] if claim else None,
        "tolerations": [*_STAY_ON_LOST_NODE, *tolerations],
    }


def _security_context(uid: int, gid: int) -> Json:
    seccomp = {"type": "RuntimeDefault"}
    return {"runAsUser": uid, "runAsGroup": gid, "runAsNonRoot": bool(uid), "seccompProfile": seccomp}


def job_pod(
    attempt: Attempt,
    grant: Grant,
    task: TaskCommand,
    host: Host,
    settings: KubernetesConfig,
    mounts: Sequence[SharedVolume],
    secret: str,
    claim: str | None,
    has_own_folder: bool,
) -> Json:
    """With `has_own_folder`, the task's working folder is an empty volume, for the files that travel."""
    job, user, gangs, is_member = attempt.job, task.user, settings.gangs, len(attempt.host_grants) > 1
    image = job.spec.settings.image or settings.image or ""
    offers = [host.offers[card] for card in grant.cards]
    limits: Json = dict(Counter(offer.resource for offer in offers if offer.resource))
    limits |= gangs.resources if is_member else {}
    if memory_mib := job.spec.settings.memory_limit(grant.slots):
        limits["memory"] = f"{max(memory_mib, grant.memory_mib)}Mi"
    spec = _base_spec(settings, image, grant.slots * host.millicores_per_slot, grant, limits, claim)
    shm = {"medium": "Memory", "sizeLimit": f"{memory_mib or settings.shm_mib}Mi"}
    volumes: dict[str, Json] = {
        SECRET_FOLDER: {
            "secret": {"secretName": secret, "defaultMode": 0o555, "items": secret_items(host.arch)}
        },
        SCRATCH: {"emptyDir": {}},
        f"{SCRATCH}/tmp": {"emptyDir": {}},
        WORK_FOLDER: {"emptyDir": {}},
        "/dev/shm": {"emptyDir": shm},
        # Only root can enter an image's own /root.
        **(
            {"/root": {"emptyDir": {}}}
            if has_own_folder and user.uid and is_below(task.folder, "/root")
            else {}
        ),
        **({task.folder: {"emptyDir": {}}} if has_own_folder else {}),
    }
    shared = {each.path: each for each in (*settings.volumes, *mounts) if each.path not in volumes}
    volumes |= {path: _volume_source(each) for path, each in shared.items()}
    spec["volumes"] = [{"name": f"v{at}", **source} for at, source in enumerate(volumes.values())]
    # Under NVIDIA's runtime, a CUDA image's own value would give the pod every GPU of its node.
    variables = {} if any(offer.resource for offer in offers) else {"NVIDIA_VISIBLE_DEVICES": "void"}
    if offers and (driver := driver_folder(host.labels)):
        variables[DRIVER_VARIABLE] = driver
    spec["containers"][0] |= {
        "command": ["/bin/sh", "-c", f". {SECRET_FOLDER}/worker; work"],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [
            *(_mount(f"v{at}", path, shared.get(path)) for at, path in enumerate(volumes)),
            *({"name": "v0", "mountPath": f"/etc/{name}", "subPath": name} for name in ("passwd", "group")),
        ],
    }
    pinned = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [grant.node]}]}
    affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pinned]}}
    spec |= {
        "affinity": {"nodeAffinity": affinity},
        "securityContext": {
            **_security_context(user.uid, user.gid),
            "supplementalGroups": [gid for gid in user.gids if gid != user.gid],
            # A kubelet refuses this if its runtime can't honour it.
            "supplementalGroupsPolicy": "Strict" if host.has_strict_groups else None,
        },
        "terminationGracePeriodSeconds": round(task.deadlines.grace_s) + _FETCH_S,
        "priorityClassName": settings.priority_class,
        "runtimeClassName": settings.runtime_class if offers else None,
    }
    if is_member and gangs.host_network:
        spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    else:
        spec["hostname"] = host_name(grant.node)
        if is_member:
            _add_hosts_file(spec)
        elif spec["hostname"] != grant.node:
            spec["hostAliases"] = [{"ip": "127.0.0.1", "hostnames": [grant.node]}]
    annotations = {
        **(gangs.annotations if is_member else {}),
        "gpuyard.io/owner": job.owner,
        "gpuyard.io/name": job.name,
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    return {"metadata": {"labels": {JOB_LABEL: str(job.id)}, "annotations": annotations}, "spec": spec}


def _add_hosts_file(spec: Json) -> None:
    """A job can't write the kubelet's /etc/hosts. A file of its own must exist before it can be mounted."""
    (job,) = spec["containers"]
    scratch = next(each for each in job["volumeMounts"] if each["mountPath"] == SCRATCH)
    spec["initContainers"] = [
        {
            **{key: job[key] for key in ("image", "imagePullPolicy", "securityContext")},
            "name": "hosts",
            "command": ["/bin/sh", "-c", f"true > {HOSTS_FILE}"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "volumeMounts": [scratch],
        }
    ]
    hosts = {"name": scratch["name"], "mountPath": "/etc/hosts", "subPath": posixpath.basename(HOSTS_FILE)}
    job["volumeMounts"].append(hosts)


def _mount(name: str, path: str, volume: SharedVolume | None) -> Json:
    mount = {"name": name, "mountPath": path, "readOnly": bool(volume and volume.read_only)}
    # An automounter mounts a user's home only when the job first enters it.
    return mount | ({"mountPropagation": "HostToContainer"} if volume and volume.host_path else {})


def _volume_source(volume: SharedVolume) -> Json:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim, "readOnly": volume.read_only}}
    if volume.nfs:
        server, _, path = volume.nfs.partition(":/")
        return {"nfs": {"server": server, "path": f"/{path}", "readOnly": volume.read_only}}
    return {"hostPath": {"path": volume.host_path}}


def placeholder_pod(
    settings: KubernetesConfig,
    millicores: int,
    grant: Grant,
    limits: Mapping[str, int],
    claim: str | None,
    selector: Mapping[str, str],
) -> Json:
    """Build a pod that only stands for a waiting task. It is deleted as soon as it has a node."""
    spec = _base_spec(settings, settings.image or "gpuyard.invalid/demand", millicores, grant, limits, claim)
    spec["containers"][0]["command"] = ["/bin/sh", "-c", "read -r _"]
    spec |= {
        "nodeSelector": {**settings.node_selector, **selector},
        "priorityClassName": DEMAND_CLASS,
        "securityContext": _security_context(_NOBODY, _NOBODY),
        "terminationGracePeriodSeconds": 0,
    }
    return {"metadata": {"labels": {DEMAND_LABEL: "true"}}, "spec": spec}
