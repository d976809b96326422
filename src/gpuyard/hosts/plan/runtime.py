"""Planning the container runtime's config."""

import posixpath
from dataclasses import replace

from gpuyard.common.errors import RefusedError
from gpuyard.hosts.journal import Action, Undo, action
from gpuyard.hosts.plan.containerd_edit import NVIDIA_RUNTIME, edited, missing_settings, rendered
from gpuyard.hosts.plan.crio import plan_crio
from gpuyard.hosts.plan.package_managers import OWN_FILE
from gpuyard.hosts.plan.steps import CONTAINERD, RUNTIME, FileChange, PlanDraft, Step
from gpuyard.hosts.plan.toolkit import plan_toolkit, plan_toolkit_settings
from gpuyard.hosts.scripts import Call
from gpuyard.hosts.survey.containerd import (
    FIRST_READER,
    ConfigFile,
    Containerd,
    Settings,
    find_containerd,
    generator_mark,
    parse_config,
    table_at,
)
from gpuyard.hosts.survey.containerd_configs import templates_of
from gpuyard.hosts.survey.manifest import K0S_DROP_IN
from gpuyard.hosts.survey.redaction import ADDS_NVIDIA, containerd_config, rancher_template


def plan_runtime(draft: PlanDraft) -> None:
    facts, settings = draft.facts, draft.pool.runtime
    for_nvidia = bool(facts.gpus_of("nvidia"))
    if for_nvidia:
        plan_toolkit(draft)
    if settings.config and not facts.exists(settings.config) and facts.is_live:
        raise RefusedError(f"{settings.config} does not exist there; check config under [runtime]")
    if draft.plan.step(CONTAINERD):
        # That step's edit has these settings too.
        if for_nvidia:
            plan_toolkit_settings(draft, settings.nvidia_default)
        return
    crio = facts.daemon("crio")
    containerd = find_containerd(facts, settings.config)
    if containerd and (containerd.daemon or not crio):
        _plan_containerd(draft, containerd, for_nvidia, settings.nvidia_default)
    elif crio or facts.exists("etc/crio/crio.conf.d/*"):
        plan_crio(draft, crio or {}, for_nvidia, settings.nvidia_default)
    else:
        draft.note("it has neither containerd nor CRI-O; run apply again once one is installed")


def _plan_containerd(
    draft: PlanDraft, containerd: Containerd, for_nvidia: bool, nvidia_default: bool
) -> None:
    if containerd.cri_problem:
        raise RefusedError(containerd.cri_problem)
    if not containerd.has_cri:
        draft.note(f"{containerd.path} disables the CRI plugin, as Docker's does, so it is left as it is")
        return
    for file in containerd.files:
        if containerd.release and containerd.release < FIRST_READER[file.version]:
            raise RefusedError(
                f"{file.path} is in version {file.version}, which its containerd can't read; mend that"
            )
    if not containerd.knows_cdi:
        draft.note(
            "its containerd is older than 1.7 and ignores CDI; NVIDIA's pods need the runtime class nvidia"
        )
    if for_nvidia:
        plan_toolkit_settings(draft, nvidia_default or containerd.has_nvidia_as_default)
    missing = missing_settings(containerd, for_nvidia, nvidia_default)
    if containerd.distribution in ("k3s", "rke2"):
        _plan_rancher(draft, containerd, missing)
        return
    file = _lasting_file(containerd) if missing else containerd.effective_file
    adds_runtime = "runtimes" in missing.get("containerd", {})
    present = table_at(containerd.cri, "containerd")
    # containerd 2 takes an old file's snapshotter only once the file names a runtime.
    has_ignored_snapshotter = (
        present.get("snapshotter", "overlayfs") != "overlayfs" and "runtimes" not in present
    )
    if adds_runtime and has_ignored_snapshotter and containerd.release >= (2,) and file.version < 3:
        raise RefusedError(
            f"adding a runtime to {file.path} would make containerd change its snapshotter; "
            "convert the file with `containerd config migrate` first"
        )
    program, unit = containerd.daemon.get("program", "containerd"), containerd.daemon.get("unit")
    # A generated config has the edit only after the restart, so its source is checked.
    checked = containerd.path if file in containerd.files else file.path
    calls: list[Call] = [("check_containerd", program, checked, NVIDIA_RUNTIME if adds_runtime else "")]
    restart: tuple[Action, ...] = ()
    if unit and ("containerd" in unit or containerd.distribution):
        calls.append(("restart_containerd", program, unit, containerd.socket))
        restart = (action("restart-service", unit),)
    elif containerd.daemon and missing:
        draft.note("its containerd is not a systemd service of its own; restart it for the edit to count")
    files = (_edit(draft, file, missing),) if missing else ()
    title = f"Edit containerd's config (version {file.version}){' and restart it' if restart else ''}"
    draft.add(
        Step(
            RUNTIME,
            title,
            _describe_missing(missing),
            files,
            tuple(calls),
            Undo(after=restart),
            rolls_back=True,
        ),
        needed=bool(missing and restart),
    )


def _lasting_file(containerd: Containerd) -> ConfigFile:
    """Return the file in which an edit outlasts a restart. A generated config's would not."""
    file, facts = containerd.effective_file, containerd.facts
    if containerd.distribution == "k0s":
        return parse_config(K0S_DROP_IN, facts.content(K0S_DROP_IN), file.version)
    if file.path == containerd.path and (template := templates_of(file.path)):
        if (text := facts.content(template)) is None:
            raise RefusedError(
                f"MicroK8s writes {file.path} anew from {template}, which could not be read; "
                "restore it, or take a new snapshot"
            )
        return parse_config(template, text)
    if file.path.startswith(("/run/", "/var/run/")) or generator_mark(file.text):
        raise RefusedError(
            f"{file.path} is generated, so an edit would not last; "
            "name its source file as config under [runtime], or have its generator add the settings"
        )
    return file


def _edit(draft: PlanDraft, file: ConfigFile, missing: Settings) -> FileChange:
    return replace(draft.file(file.path, edited(file, missing)), shown=containerd_config)


def _describe_missing(missing: Settings) -> str:
    inner = missing.get("containerd", {})
    lacks = {
        "CDI is off": "enable_cdi" in missing,
        "it does not read CDI specs from /var/run/cdi": "cdi_spec_dirs" in missing,
        "it has no runtime nvidia": "runtimes" in inner,
        "nvidia is not its default runtime": "default_runtime_name" in inner,
    }
    return "; ".join(reason for reason in lacks if lacks[reason])


def _plan_rancher(draft: PlanDraft, containerd: Containerd, missing: Settings) -> None:
    """Plan for k3s or RKE2. They overwrite containerd's config at each start, so it is never edited."""
    name, main = containerd.distribution, containerd.files[0]
    folder = posixpath.dirname(main.path)
    template_path = f"{folder}/config{'-v3' if main.version >= 3 else ''}.toml.tmpl"
    template = draft.facts.content(template_path)
    nvidia = table_at(missing, "containerd", "runtimes", "nvidia")
    runtimes = {"nvidia": nvidia} if nvidia else {}
    files: list[FileChange] = []
    if template and "{{" not in template:
        if missing:
            files.append(_edit(draft, parse_config(template_path, template), missing))
    else:
        # k3s's own template adds NVIDIA's runtime whenever the toolkit is installed. A copy of it may not.
        adds_nvidia = ADDS_NVIDIA.search(template or "")
        if template and runtimes and not adds_nvidia:
            addition = rendered(main, {"containerd": {"runtimes": runtimes}})
            files.append(_append(draft, template_path, template, addition))
        if "default_runtime_name" in missing.get("containerd", {}):
            text = OWN_FILE + "default-runtime: nvidia\n"
            files.append(draft.file(f"/etc/rancher/{name}/config.yaml.d/50-gpuyard.yaml", text))
        if "enable_cdi" in missing:
            draft.note(
                f"CDI is off in its {name}, whose base template can't be added to; "
                "releases with containerd 2 have it on"
            )
    unit = containerd.daemon.get("unit")
    if not unit:
        if runtimes:
            draft.note(f"{name} is not running; it adds NVIDIA's runtime to its config when it starts")
        calls: tuple[Call, ...] = ()
    else:
        calls = (("restart_rancher", unit, main.path) if runtimes else ("restart_unit", unit),)
    undo = Undo(after=(action("restart-service", unit),) if unit else ())
    reason = f"{_describe_missing(missing)}; {name} writes config.toml anew at each start"
    step = Step(
        RUNTIME,
        f"Have {name} rewrite containerd's config",
        reason,
        tuple(files),
        calls,
        undo,
        rolls_back=True,
    )
    draft.add(step, needed=bool(runtimes and unit))


def _append(draft: PlanDraft, path: str, template: str, addition: str) -> FileChange:
    def shown(text: str) -> str:
        return rancher_template(template) + containerd_config(text.removeprefix(template))

    return replace(draft.file(path, template + addition), shown=shown)
