"""Checks at submission that a job's pod can be given its folder and its input."""

import os
import posixpath
import re
from collections.abc import Iterable

from gpuyard.batch.config.kubernetes import KubernetesConfig
from gpuyard.batch.config.users import User
from gpuyard.common.errors import FolderNeededError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.jobs.folders import FETCH_NOTICE, archive_path, in_home, is_below
from gpuyard.jobs.home import Home
from gpuyard.runners.kubernetes.pods.manifests import host_mounts
from gpuyard.runners.kubernetes.worker.scripts import can_write, is_shared

# A volume in one of these places would hide what the image or the worker needs.
_SYSTEM_FOLDER = re.compile(
    r"/+|/(opt|var|run|gpuyard|usr(/local)?)|(/usr(/local)?)?/(s?bin|lib\w*)(/.*)?"
    r"|/(etc|dev|proc|sys|gpuyard-kit)(/.*)?"
)


def with_own_volumes(settings: KubernetesConfig, volumes: Iterable[str]) -> KubernetesConfig:
    """A folder that a job has asked to have mounted is that job's own choice, and does not travel either."""
    mounts = host_mounts(volumes, settings)
    return settings.model_copy(update={"volumes": (*settings.volumes, *mounts)}) if mounts else settings


def can_travel(folder: str, settings: KubernetesConfig) -> bool:
    return not (is_shared(folder, settings) or _SYSTEM_FOLDER.fullmatch(folder))


def check_folder(home: Home, settings: KubernetesConfig, user: User, launch: Json) -> list[str]:
    """Returns warnings."""
    settings = settings.for_folder(launch.get("cwd"), launch.get("folder_key"))
    settings = with_own_volumes(settings, launch.get("volumes", ()))
    folder, key = in_home(launch.get("cwd") or "~", user.home), launch.get("folder_key")
    travels = bool(launch.get("cwd")) and can_travel(folder, settings)
    if travels and (":" in folder or not folder.isprintable()):
        raise RefusedError(
            f"a pod can't have a folder named {printable(folder)}; use one with a plainer name"
        )
    if travels and (key is None or (key and not _keep(home, user, key))):
        raise FolderNeededError(
            f"the cluster does not share {folder}, and the server has no copy of it; submit the job "
            "from that folder with a current gpuyard, or leave out its working folder"
        )

    def resolved(path: str) -> str:
        return in_home(path, user.home) if path.startswith(("~", "$HOME")) else posixpath.join(folder, path)

    source = resolved(launch.get("stdin_path") or os.devnull)
    if not (source == os.devnull or is_shared(source, settings) or (travels and is_below(source, folder))):
        raise RefusedError(
            f"the job's pod would not have its input {source}; put that on a shared volume, "
            "or in the job's working folder"
        )
    outputs = [
        resolved(path) for name in ("stdout_path", "stderr_path") if (path := launch.get(name)) is not None
    ]
    warnings = []
    if launch.get("cwd") and not (travels or is_shared(folder, settings)):
        warnings.append(f"{folder} is a system folder, so none of its files travel with the job")
    if not is_shared(folder, settings):
        warnings.append(FETCH_NOTICE)
    elif not all(can_write(path, settings) for path in outputs):
        warnings.append(
            "the cluster can't write to this job's output file, so that will wait for `gpuyard fetch`"
        )
    return warnings


def _keep(home: Home, user: User, key: str) -> bool:
    """Note that a further job needs the archive, and return whether it is there."""
    try:
        os.utime(archive_path(home, user.uid, key))
    except FileNotFoundError:
        return False
    return True
