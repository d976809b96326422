"""Planning package sources: the vendors' repositories or their mirrors, and Debian's non-free parts."""

import re
from dataclasses import replace

from gpuyard.catalog.systems import System
from gpuyard.common.versions import parse_version
from gpuyard.hosts.plan.package_managers import ConfigFiles, Preference, Repository
from gpuyard.hosts.plan.steps import PlanDraft, Step
from gpuyard.hosts.survey import redaction

NON_FREE = "non-free"

_DEBIAN_COMPONENTS = ("contrib", "non-free", "non-free-firmware")
# From this ROCm on, the libdrm that it needs is in a repository of its own.
_GRAPHICS_APART_FROM = (7,)


def add_nvidia(draft: PlanDraft) -> None:
    folder = f"{draft.system.nvidia_folder}/{'sbsa' if draft.facts.architecture == 'aarch64' else 'x86_64'}"
    key = {"deb": "cuda-keyring_1.1-1_all.deb", "rpm": f"{draft.system.rpm_key}.pub"}[draft.packages.format]
    repository = Repository("gpuyard-nvidia", draft.context.mirrors.nvidia, folder, f"{folder}/{key}")
    _add(draft, "NVIDIA's repository", repository, [])


def add_toolkit(draft: PlanDraft) -> None:
    machine, kind = draft.facts.architecture or "x86_64", draft.packages.format
    architecture = {"deb": "arm64" if machine == "aarch64" else "amd64", "rpm": machine}[kind]
    root, folder = draft.context.mirrors.nvidia_toolkit, f"stable/{kind}/{architecture}"
    repository = Repository("gpuyard-nvidia-toolkit", root, folder, "gpgkey", signs_rpms=False)
    _add(draft, "the container toolkit's repository", repository, [])


def add_amd(draft: PlanDraft, amdgpu: str | None, rocm: str) -> None:
    release = draft.facts.os_release.get("VERSION_ID", draft.system.version).removesuffix(".0")
    root, suite = draft.context.mirrors.amd, draft.system.amd_suite
    is_deb = draft.packages.format == "deb"
    # RHEL 8 has had its last minor release, and AMD's folder for it has only the major one.
    system = "ubuntu" if is_deb else f"el/{'8' if draft.system.version == '8' else release}/main/x86_64"
    folders = {"amdgpu": f"amdgpu/{amdgpu}/{system}"} if amdgpu else {}
    folders["rocm"] = f"rocm/apt/{rocm}" if is_deb else f"rocm/{suite}/{rocm}/main"
    if parse_version(rocm) >= _GRAPHICS_APART_FROM:
        folders["graphics"] = f"graphics/{rocm}/{system}"
    for name, folder in folders.items():
        key = "rocm/rocm.gpg.key"
        repository = Repository(f"gpuyard-{name}", root, folder, key, f"{suite} main", dnf_priority=50)
        # The distributions have older packages under some of ROCm's names.
        pin = draft.packages.pin_files(repository.name, Preference("*", "release o=repo.radeon.com", 600))
        _add(draft, f"AMD's {name} repository", repository, pin)


def _add(draft: PlanDraft, title: str, repository: Repository, pin: ConfigFiles) -> None:
    draft.plan.repositories.append(repository)
    if _is_configured(draft, repository.url):
        return
    files = tuple(draft.file(*each) for each in draft.packages.repository_files(repository) + pin)
    keyring = draft.packages.keyring(repository)
    calls = (("fetch_key", repository.key_url, keyring),) if keyring else ()
    reason = f"packages come from {repository.url}"
    step = Step(repository.name, f"Add {title}", reason, files, calls, rolls_back=True)
    draft.add(step, needed=keyring is not None and not draft.facts.exists(keyring))


def _is_configured(draft: PlanDraft, url: str) -> bool:
    """Check if the host has this source already. apt fails if one is listed twice with different keys."""
    stem = url.rpartition("/")[0]
    return any(
        theirs.rstrip("/") in (url, redaction.without_mirrors(url))
        or re.fullmatch(rf"{re.escape(stem)}/\$(\(ARCH\)|basearch)/?", theirs)
        for theirs, *_ in draft.facts.rows("repositories")
    )


def add_non_free(draft: PlanDraft) -> None:
    """Add the non-free components to Debian's own entries, since a second entry would conflict with them."""
    if draft.system.id != "debian":
        return
    files = []
    for path in (*draft.facts.paths("etc/apt/sources.list"), *draft.facts.paths("etc/apt/sources.list.d/*")):
        if path.endswith((".list", ".sources")) and (text := draft.facts.content(path)):
            has_stanzas = path.endswith(".sources")
            change = draft.file(path, (_extend_stanzas if has_stanzas else _extend_lines)(text, draft.system))
            files.append(replace(change, shown=redaction.apt_stanzas if has_stanzas else redaction.apt_lines))
    draft.add(Step(NON_FREE, "Enable Debian's non-free packages", "the driver is among them", tuple(files)))


def _is_debian(uris: str, suites: str, components: str, system: System) -> bool:
    is_archive = redaction.DEBIAN_ARCHIVE.search(uris)
    is_release = re.search(rf"(^|\s)({system.codename}|stable|oldstable)(-updates|-security)?(\s|$)", suites)
    return bool(is_archive and is_release) and "main" in components.split()


def _missing(components: str) -> str:
    return "".join(f" {name}" for name in _DEBIAN_COMPONENTS if name not in components.split())


def _extend_lines(text: str, system: System) -> str:
    def extend(entry: re.Match[str]) -> str:
        return entry[0] + (_missing(entry[3]) if _is_debian(entry[1], entry[2], entry[3], system) else "")

    return redaction.APT_LINE.sub(extend, text)


def _extend_stanzas(text: str, system: System) -> str:
    def extend(stanza: re.Match[str]) -> str:
        uris, suites, components = redaction.stanza_fields(stanza[0])
        if not _is_debian(uris, suites, components, system):
            return stanza[0]
        return re.sub(r"(?mi)^components:.*\S", lambda line: line[0] + _missing(components), stanza[0])

    return redaction.APT_STANZA.sub(extend, text)
