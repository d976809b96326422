"""A pinned kernel, with real GRUB and apt. The guest has no GPU, so its check is made up."""

import subprocess

from gpuyard.catalog.systems import find_system
from gpuyard.common.errors import HostError
from gpuyard.hosts.apply.host_run import HostRun, Rollout
from gpuyard.hosts.apply.maintenance import DrainOptions, HostMaintenance
from gpuyard.hosts.plan import kernel
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.plan.steps import VERIFY, PlanDraft, Step
from gpuyard.hosts.survey.collect import connect
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.reading import survey_host
from gpuyard.spec.load import check_file
from tests.hosts.mirror import build_package
from tests.vm.guest import WEB, Guest


def offer_cloud_kernel(site, root):
    """Debian's cloud kernel, with the one module that the guest needs beyond its initramfs."""
    (modules,) = (root / "lib/modules").iterdir()
    needed = [*(root / "boot").glob("[vi]*"), *modules.rglob("qemu_fw_cfg.ko"), *modules.glob("modules.*")]
    files = {str(path.relative_to(root)): path for path in needed} | {"DEBIAN/postinst": "#!/bin/sh\n"}
    build_package(www := site.folder / "www", f"linux-image-{modules.name}", "1", files)
    # The guest has headers, so its next kernel gets them too.
    build_package(www, f"linux-headers-{modules.name}", "1")
    (www / "Packages").write_bytes(subprocess.check_output(["apt-ftparchive", "packages", "."], cwd=www))
    return modules.name


def test_a_kernel_that_fails_verify_is_left_again(site, images, monkeypatch):
    guest = Guest(site, images, [])
    old, new = guest.sh("uname -r").strip(), offer_cloud_kernel(site, images / "chroot")
    guest.sh(f"echo 'deb [trusted=yes] {WEB} /' > /etc/apt/sources.list")
    site.spec(f'kernel = "{new}"')
    spec = check_file(site.folder / "cluster.toml").spec
    context, checked = PoolContext("gpu", spec.pools["gpu"], spec.mirrors, []), []

    def verify(_, facts):
        checked.append((facts.kernel, guest.sh("grub-editenv - list")))
        if facts.kernel == new:
            raise HostError("verify did not pass")
        return []

    def planner(facts):
        draft = PlanDraft(facts, find_system(facts.os_name), context)
        kernel.plan_keeping(draft)
        kernel.plan_kernel(draft)
        draft.add(Step(VERIFY, "Verify", "", is_live=True), needed=True)
        return draft.plan

    monkeypatch.setattr(HostMaintenance, "verify", verify)
    transport = connect(spec.pools["gpu"].targets()[0], spec.ssh)
    options = DrainOptions(force=False, wait_s=60, boot_wait_s=600, nodes=None)
    rollout = Rollout(True, 1, options, site.folder / "known-good.toml", print)
    outcome = HostRun(transport, context, planner, Facts(survey_host(transport)), rollout).run()

    assert outcome.detail.endswith(f"It is back on the kernel {old}, which passed verify."), outcome
    assert [release for release, _ in checked] == [new, old]
    assert all(f"gnulinux-{release}-advanced" in saved for release, saved in checked)
    assert guest.sh("uname -r; ls /var/lib/gpuyard/journal") == f"{old}\n"
