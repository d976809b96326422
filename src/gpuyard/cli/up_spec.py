"""The spec that `gpuyard up` works from: the one that it is given, or one that it writes or completes."""

import os
from collections.abc import Callable
from pathlib import Path

import typer

from gpuyard.cli.console import say
from gpuyard.cli.host_options import DEFAULT_SPEC, load_spec, problem_line
from gpuyard.cli.spec import draft_for, named_targets
from gpuyard.common.errors import GpuyardError, NotFoundError, RefusedError
from gpuyard.common.files import read_text, replace_file
from gpuyard.common.text import listed
from gpuyard.spec.draft import with_kubernetes
from gpuyard.spec.load import check_text
from gpuyard.spec.schema import ClusterSpec


def spec_for(words: list[str], ssh_config: Path | None, bundle: Path | None) -> Path:
    """Return the spec that the command's words mean. For hosts, it is written if there is none."""
    files = [word for word in words if word.endswith(".toml") or os.path.isfile(word)]
    if files and words[1:]:
        raise typer.BadParameter("give one spec, or hosts")
    path, targets = Path(files[0]) if files else DEFAULT_SPEC, [] if files else named_targets(words)
    if files or os.path.lexists(path):
        spec = load_spec(path) if targets or ssh_config else None
        known = (
            {target.file_name for pool in spec.pools.values() for target in pool.targets()} if spec else ()
        )
        if new := [target.name for target in targets if target.file_name not in known]:
            raise RefusedError(
                f"{path} exists, and lacks {listed(new[:5])}; add them to a pool there, and run `gpuyard up`"
            )
        if spec and ssh_config and spec.ssh.config != str(ssh_config.absolute()):
            raise RefusedError(f"--ssh-config is for a new spec; set config under [ssh] in {path}")
        return path
    if not targets:
        raise NotFoundError(f"there is no {path} here; name the hosts, as in `gpuyard up 'admin@gpu[01-16]'`")
    text, failures = draft_for(targets, path, None, ssh_config)
    for name, error in failures.items():
        say(f"{name}: {error}")
    if failures:
        raise RefusedError("nothing was written or changed; mend those hosts, or leave them out")
    replace_file(path, text.encode())
    say(f"wrote {path}")
    # An existing spec gets its control plane only once the user has agreed to the plan.
    _, save = completed_spec(path, load_spec(path), bundle)
    save()
    return path


def completed_spec(
    path: Path, spec: ClusterSpec, bundle: Path | None
) -> tuple[ClusterSpec, Callable[[], None]]:
    """Give the spec a control plane if it names no cluster, and the bundle. The function stores that."""
    settings, additions = spec.kubernetes, dict[str, object]()
    if not (settings.control_plane or settings.kubeconfig):
        additions["control_plane"] = [_first_leader(spec)]
    # Otherwise a later `plan` or `apply` would turn to the internet.
    if bundle and not (settings.bundle and Path(settings.bundle).resolve() == bundle.resolve()):
        additions["bundle"] = str(bundle.absolute())
    if not additions:
        return spec, lambda: None
    original = read_text(path)
    text = with_kubernetes(original, additions)
    checked = check_text(text, path.absolute().parent)
    if not checked.spec:
        raise RefusedError(
            listed(problem_line(path, each) for each in checked.problems if not each.is_warning)
        )
    if "control_plane" in additions:
        say(f"{path} names no cluster, so {_first_leader(spec)} is to be the control plane of a new one")

    def save() -> None:
        if read_text(path) != original:
            raise GpuyardError(f"{path} has changed since it was planned; run the command again")
        replace_file(path, text.encode())

    return checked.spec, save


def _first_leader(spec: ClusterSpec) -> str:
    """Prefer a host whose pool names no GPU."""
    pools = sorted(spec.node_pools().values(), key=lambda pool: bool(pool.gpu or pool.gpus_per_node))
    if name := next((target.name for pool in pools for target in pool.targets()), None):
        return name
    raise RefusedError(
        'the spec has no hosts with use = "containers", so there is nothing to make a cluster of'
    )
