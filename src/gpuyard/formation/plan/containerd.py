"""Planning a containerd that a kubelet can use. One that the host has, such as Docker's, is kept."""

from dataclasses import replace

import tomlkit

from gpuyard.bundle.contents import RUNTIME_PROGRAMS
from gpuyard.common.errors import RefusedError
from gpuyard.common.versions import Version, parse_version
from gpuyard.formation.plan.context import NodeContext, installation
from gpuyard.formation.plan.units import UNITS, unit_file
from gpuyard.hosts.journal import Undo, action
from gpuyard.hosts.plan.containerd_edit import edited, missing_settings
from gpuyard.hosts.plan.package_managers import OWN_FILE
from gpuyard.hosts.plan.steps import CONTAINERD, FileChange, PlanDraft, Step
from gpuyard.hosts.survey.containerd import (
    CRI_TABLES,
    ConfigFile,
    Containerd,
    Settings,
    find_containerd,
    generator_mark,
    merged,
    parse_config,
    table_at,
)
from gpuyard.hosts.survey.manifest import DEFAULT_CONTAINERD_CONFIG
from gpuyard.hosts.survey.redaction import containerd_config

CNI_FOLDER = "/opt/cni/bin"

_UNIT_NAME = "containerd.service"
_SOCKET = "/run/containerd/containerd.sock"
_IMAGES_TABLE = "io.containerd.cri.v1.images"
_RUNC_SHIM = "io.containerd.runc.v2"
_UNIT = """[Unit]
Description=containerd
After=network.target local-fs.target

[Service]
Type=notify
ExecStart=/usr/local/bin/containerd
Restart=always
RestartSec=2
# Containers outlive a restart, and containerd manages their cgroups.
KillMode=process
Delegate=yes
TasksMax=infinity
LimitNOFILE=1048576
LimitMEMLOCK=infinity
OOMScoreAdjust=-999

[Install]
WantedBy=multi-user.target
"""


def plan_containerd(draft: PlanDraft, node: NodeContext) -> None:
    facts, bundled = draft.facts, node.bundle.contents.containerd
    found = find_containerd(facts, draft.pool.runtime.config)
    containerd = found or Containerd(facts, DEFAULT_CONTAINERD_CONFIG, {})
    is_own = (facts.content(f"{UNITS}/{_UNIT_NAME}") or "").startswith(OWN_FILE)
    release = containerd.release
    installs = not release or (
        is_own and (release < parse_version(bundled) or facts.is_unfinished(CONTAINERD))
    )
    _check(containerd)
    changes = _config_changes(draft, node, containerd, parse_version(bundled) if installs else release)
    is_off = not (containerd.daemon and facts.is_enabled(_UNIT_NAME))
    calls = (("start_containerd", containerd.path),)
    if installs:
        uploads = node.programs(*RUNTIME_PROGRAMS)
        step = Step(
            CONTAINERD,
            f"Install containerd {bundled} and runc",
            "it has an older one from gpuyard" if release else "it has none",
            (*changes, unit_file(draft, _UNIT_NAME, _UNIT)),
            (installation("/usr/local/bin", uploads), *calls),
            Undo(before=(action("disable-service", _UNIT_NAME),), after=(action("reload-services"),)),
            uploads=uploads,
        )
    else:
        undo = Undo(after=(action("restart-service", _UNIT_NAME),))
        reason = "its config lacks what a kubelet needs" if changes else "it does not start at each boot"
        step = Step(
            CONTAINERD, "Set up containerd and restart it", reason, changes, calls, undo, rolls_back=True
        )
    draft.add(step, needed=installs or is_off)


def _check(containerd: Containerd) -> None:
    if not containerd.knows_cdi:
        raise RefusedError(
            "its containerd is older than 1.7, and can't give GPUs to pods; "
            "upgrade it, or remove it so that gpuyard installs its own"
        )
    if containerd.distribution or containerd.socket != _SOCKET or generator_mark(containerd.files[0].text):
        raise RefusedError(
            f"its containerd, with the config {containerd.path}, belongs to another program; remove that"
        )


def _config_changes(
    draft: PlanDraft, node: NodeContext, containerd: Containerd, release: Version
) -> tuple[FileChange, ...]:
    newest = 3 if release >= (2,) else 2
    texts = {file.path: text for file in containerd.files if (text := _with_cri_enabled(file, newest))}
    file = containerd.effective_file
    file = parse_config(file.path, texts.get(file.path, file.text), newest)
    if file.version == 1:
        raise RefusedError(
            f"{file.path} is in version 1; replace it with what `containerd config dump` prints"
        )
    for table, missing in _missing(draft, node, containerd, file, release).items():
        if missing:
            texts[file.path] = edited(file, missing, table)
            file = parse_config(file.path, texts[file.path])
    return tuple(replace(draft.file(path, text), shown=containerd_config) for path, text in texts.items())


def _with_cri_enabled(file: ConfigFile, version_if_bare: int) -> str | None:
    """Return the file's text with the CRI plugin no longer disabled, as Docker's package has it."""
    disabled = file.data.get("disabled_plugins", [])
    kept = [name for name in disabled if name not in (*CRI_TABLES.values(), _IMAGES_TABLE)]
    if kept == disabled:
        return None
    document = tomlkit.parse((file.text or "").removeprefix("\ufeff"))
    document["disabled_plugins"] = kept
    if set(file.data) == {"disabled_plugins"} and not kept:
        document["version"] = version_if_bare
    return tomlkit.dumps(document)


def _missing(
    draft: PlanDraft, node: NodeContext, containerd: Containerd, file: ConfigFile, release: Version
) -> dict[str, Settings]:
    """Return the settings that each plugin's table lacks, with those that the GPUs need."""
    cri, runtime = containerd.cri, draft.pool.runtime
    wanted = missing_settings(containerd, bool(draft.facts.gpus_of("nvidia")), runtime.nvidia_default)
    present = merged({"runc": {}}, table_at(merged(cri, wanted), "containerd", "runtimes"))
    # The kubelet's cgroups are systemd's, and a runtime that disagrees starts no pod.
    runtimes = {
        name: {"runtime_type": _RUNC_SHIM, "options": {"SystemdCgroup": True}}
        for name in present
        if table_at(present, name).get("runtime_type", _RUNC_SHIM) == _RUNC_SHIM
    }
    wanted = merged(wanted, {"containerd": {"runtimes": runtimes}})
    # Debian builds containerd with another default. From 2.1 on there are two keys, which exclude each other.
    cni = table_at(cri, "cni")
    if cni.get("bin_dirs") or (release >= (2, 1) and file.version >= 3 and not cni.get("bin_dir")):
        wanted["cni"] = {"bin_dirs": list(dict.fromkeys([*cni.get("bin_dirs", ()), CNI_FOLDER]))}
    else:
        wanted["cni"] = {"bin_dir": CNI_FOLDER}
    pause, images = node.bundle.contents.pause_image, {}
    if file.version < 3:
        wanted["sandbox_image"] = pause
    else:
        images = _lacking(
            {"pinned_images": {"sandbox": pause}}, table_at(file.data, "plugins", _IMAGES_TABLE)
        )
    return {
        CRI_TABLES[file.version]: _lacking(merged(wanted, node.settings.containerd), cri),
        _IMAGES_TABLE: images,
    }


def _lacking(wanted: Settings, present: Settings) -> Settings:
    inner = {
        key: _lacking(value, table_at(present, key))
        for key, value in wanted.items()
        if isinstance(value, dict)
    }
    values = {key: value for key, value in wanted.items() if key not in inner and present.get(key) != value}
    return values | {key: value for key, value in inner.items() if value}
