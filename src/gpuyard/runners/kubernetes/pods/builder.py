"""Checks what a job asks of its pods, and builds those pods with their Secret and their claims."""

import base64
import hashlib
import os
import stat
from collections.abc import Sequence

from gpuyard.batch.config.users import accounts_of
from gpuyard.batch.state.attempt import Attempt
from gpuyard.common.errors import ForbiddenError, GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import LaunchSpec, RunSettings
from gpuyard.kube.load_report import sampling_annotations
from gpuyard.runners.kubernetes.pods.manager import Pod, PodManager
from gpuyard.runners.kubernetes.pods.manifests import claim_manifest, host_mounts, job_pod
from gpuyard.runners.kubernetes.pods.rdma import with_rdma
from gpuyard.runners.kubernetes.worker.environment import MAX_ENVIRONMENT_BYTES, exports, secret_files
from gpuyard.runners.task import TaskCommand

_LOOSE_GROUPS = (
    "the node's container runtime lets an image add groups, so only the default image is allowed; "
    "upgrade to containerd 2 or CRI-O 1.31, or set trust_images in [kubernetes]"
)


class PodBuilder:
    def __init__(self, manager: PodManager, is_shared: bool) -> None:
        self._manager, self._cache, self._is_shared = manager, manager.cache, is_shared

    def validate(self, job: RunSettings) -> None:
        settings = self._cache.config.kubernetes
        if not (job.image or settings.image):
            raise RefusedError(
                "the job needs an image: give --image, or -l docker_images=NAME, or the server a default"
            )
        if self._is_shared and job.uid == 0 and not (settings.allow_root or self._is_administrators(job)):
            raise ForbiddenError("root may not run jobs here; allow_root in [kubernetes] permits it")
        hosts = self._cache.in_use()
        if (
            self._cache.is_loaded
            and self._needs_strict_groups(job)
            and not any(host.has_strict_groups for host in hosts)
        ):
            raise ForbiddenError(_LOOSE_GROUPS)

    def _needs_strict_groups(self, job: RunSettings) -> bool:
        settings = self._cache.config.kubernetes
        is_foreign = job.image not in (None, settings.image) and not settings.trust_images
        has_files = settings.volumes or settings.host_paths
        return self._is_shared and is_foreign and bool(has_files) and not self._is_administrators(job)

    def _is_administrators(self, job: RunSettings) -> bool:
        """An administrator can admit anyone with any uid and groups, so the guards protect nothing."""
        return any(
            each.administrator and each.uid == job.uid for each in accounts_of(self._cache.config).values()
        )

    def validate_launch(self, launch: Json) -> list[str]:
        host_mounts(launch.get("volumes", ()), self._cache.config.kubernetes)
        if len(os.fsencode(exports(launch.get("environment", {})))) > MAX_ENVIRONMENT_BYTES:
            raise RefusedError(
                f"the environment is over {MAX_ENVIRONMENT_BYTES} bytes; unset its largest variables"
            )
        if (source := launch.get("stdin")) and _is_file_or_pipe(source):
            raise RefusedError(
                "this client can't send standard input to a pod; upgrade it, or use a shared file"
            )
        return []

    def manifests(
        self,
        attempt: Attempt,
        launch: LaunchSpec,
        task: TaskCommand,
        pods: Sequence[Pod],
        has_own_folder: bool,
    ) -> list[Json]:
        manager, server = self._manager, self._cache.server
        settings = self._cache.config.kubernetes.for_folder(launch.cwd, launch.folder_key)
        self.validate(job := attempt.job.spec.settings)
        if self._needs_strict_groups(job) and not all(pod.host.has_strict_groups for pod in pods):
            # Other nodes would do, so the job waits.
            raise GpuyardError(_LOOSE_GROUPS)
        mounts, files = host_mounts(launch.volumes, settings), secret_files(task.user, launch)
        data = {name: base64.b64encode(content).decode() for name, content in files.items()}
        body, manifests = {"immutable": True, "data": data}, []
        per_host = with_rdma(settings, [pod.host for pod in pods])
        for pod, grant, own in zip(pods, attempt.host_grants, per_host, strict=True):
            secret = manager.share(pod, manager.secrets, _key(server, attempt.job.owner, body), body)
            claim = None
            if devices := [pod.host.offers[card] for card in grant.cards if pod.host.offers[card].device]:
                key = _key(server, grant.node, *(offer.card.id for offer in devices))
                claim = manager.share(pod, manager.claims, key, claim_manifest(devices))
            manifests.append(
                job_pod(attempt, grant, task, pod.host, own, mounts, secret, claim, has_own_folder)
            )
            manifests[-1]["metadata"]["annotations"] |= sampling_annotations(
                manager.cache.config.sample_s, grant.share
            )
        return manifests


def _is_file_or_pipe(source: Json) -> bool:
    try:
        status = os.stat(f"/proc/{source['pid']}/fd/{source['fd']}")
    except OSError:
        return False
    return status.st_ino == source["inode"] and not stat.S_ISCHR(status.st_mode)


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]
