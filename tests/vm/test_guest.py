import hashlib
import json
from pathlib import Path

from tests.hosts.mirror import build_package
from tests.vm.guest import WEB, Guest, slot, sriov_card

INTEL_IOMMU = "intel-iommu,intremap=on"
RADEON_WITH_AUDIO = [
    slot(1),
    "ati-vga,bus=slot1,addr=0.0,multifunction=on,romfile=",
    "ich9-intel-hda,bus=slot1,addr=0.1",
]


def first_broken(site, *options):
    return json.loads(site("doctor", "--host", "guest", "--spec", "cluster.toml", "--json", *options).stdout)[
        "first_broken"
    ]


def state(guest):
    return guest.sh("cat /proc/cmdline /boot/grub/grub.cfg; ls /sys/kernel/iommu_groups") + guest.checksums()


def test_passthrough_from_iommu_off_to_vfio_and_back(site, images):
    guest = Guest(site, images, [INTEL_IOMMU, *RADEON_WITH_AUDIO])

    def drivers():
        return guest.sh(
            "for each in 0 1; do basename $(readlink /sys/bus/pci/devices/0000:01:00.$each/driver || "
            "echo none); done"
        ).split()

    site.spec('use = "passthrough"')
    guest.sh("update-grub")
    before, drivers_before = state(guest), drivers()
    assert guest.sh("ls /sys/kernel/iommu_groups; command -v python3 || :") == ""
    assert first_broken(site, "--use", "passthrough") == "iommu"

    site.must("needs reboot", "apply")
    site.must("changed", "apply", "--reboot")
    assert {"keep=me", "quiet", "console=ttyS0", "intel_iommu=on", "iommu=pt"} <= set(
        guest.sh("cat /proc/cmdline").split()
    )
    assert drivers() == ["vfio-pci"] * 2
    guest.reboot()
    assert drivers() == ["vfio-pci"] * 2
    assert first_broken(site) is None
    after = state(guest)
    site.must("unchanged", "apply", "--reboot")
    assert state(guest) == after

    guest.sh("systemd-run -q -u vm -p Type=exec -p StandardInput=file:$(ls /dev/vfio/[0-9]*) sleep 1d")
    assert "in use by sleep" in site.outcomes("undo", "--reboot")["guest"][1]
    guest.sh("systemctl stop vm")
    site.must("changed", "undo", "--reboot")
    assert (state(guest), drivers()) == (before, drivers_before)


def test_amds_iommu_comes_on_and_a_card_that_shares_its_group_is_not_bound(site, images):
    guest = Guest(
        site,
        images,
        [
            "amd-iommu,intremap=off",
            "pcie-pci-bridge,id=old",
            "pci-testdev,bus=old,addr=1",
            "virtio-rng-pci,bus=old,addr=2",
        ],
    )
    site.spec('use = "passthrough"\ngpu = "T4"')
    result, detail = site.outcomes("apply", "--reboot")["guest"]
    assert (result, "(1af4:1005, virtio-pci) is in IOMMU group" in detail) == ("failed", True)
    assert "amd_iommu=on" in guest.sh("cat /proc/cmdline")
    assert guest.sh("ls /dev/vfio/[0-9]* /etc/systemd/system/gpuyard* 2> /dev/null || :") == ""
    # QEMU's device has fewer BARs than any real card, so `bars` is the first broken link here.
    examined = json.loads(site("doctor", "--host", "guest", "--spec", "cluster.toml", "--json").stdout)
    assert {link["name"]: link["state"] for link in examined["links"]}["vfio"] == "broken"


def test_vgpus_in_all_three_layouts_outlast_a_reboot(site, images):
    guest = Guest(
        site,
        images,
        [INTEL_IOMMU, *sriov_card(1), *sriov_card(2), "pci-testdev,addr=0x10", "pci-testdev,addr=0x11"],
    )
    source = "usr/src/manager-1"
    files = {
        f"{source}/nvidia.c": Path(__file__).with_name("manager.c"),
        f"{source}/Makefile": "obj-m := nvidia.o\n",
        f"{source}/dkms.conf": "PACKAGE_NAME=manager\nPACKAGE_VERSION=1\nBUILT_MODULE_NAME[0]=nvidia\n"
        "DEST_MODULE_LOCATION[0]=/updates\n",
        "usr/lib/modules-load.d/manager.conf": "nvidia\n",
        "DEBIAN/postinst": "#!/bin/sh\ndkms install manager/1\n",
    }
    package = build_package(site.folder / "www", "manager", "1", files)
    sha256 = hashlib.sha256(package.read_bytes()).hexdigest()
    settings = f'manager_url = "{WEB}/{package.name}"\nmanager_sha256 = "{sha256}"\n'
    settings += 'placement = "spread"\nscheduler = "fixed-share"\n'

    def write_spec(types):
        site.spec(f'use = "vgpu"\n[pools.gpu.vgpu]\n{settings}types = {{ {types} }}')

    def vgpus():
        return guest.sh(
            """
            for each in /sys/bus/mdev/devices/*; do
              [ ! -e $each ] || echo $(readlink $each | rev | cut -d/ -f2 | rev) \\
                $(basename $(readlink $each/mdev_type)) ${each##*/}
            done | sort
            grep -svx 0 /sys/bus/pci/devices/*/nvidia/current_vgpu_type | sed 's|.*devices/||; s|/.*:| |'"""
        ).splitlines()

    write_spec("T4-8Q = 2, A10-12Q = 2, L40S-24Q = 2")
    site.must("changed", "apply", "--reboot")
    assert "s3cret" not in site.last_output
    made = vgpus()
    assert [line.split()[:2] for line in made] == [
        ["0000:00:10.0", "nvidia-233"],
        ["0000:00:11.0", "nvidia-233"],
        ["0000:01:00.1", "nvidia-601"],
        ["0000:01:00.2", "nvidia-601"],
        ["0000:02:00.1", "1155"],
        ["0000:02:00.2", "1155"],
    ]
    assert guest.sh("cat /sys/module/nvidia/parameters/NVreg_RegistryDwords") == "RmPVMRL=0x11\n"
    guest.reboot()
    assert vgpus() == made
    assert first_broken(site) is None
    site.must("unchanged", "apply", "--reboot")

    # The L40S is full, and so lists no type any more.
    listing = site("vgpu", "types", "L40S-24Q", "--host", "guest", "--spec", "cluster.toml", "--json")
    (found,) = json.loads(listing.stdout)["types"]
    assert (found["id"], found["layout"], found["in_use"], len(found["addresses"])) == (
        "nvidia-1155",
        "vendor-vfio",
        2,
        4,
    )

    write_spec("T4-8Q = 1, T4-16Q = 1, A10-24Q = 1, L40S-48Q = 1")
    site.must("changed", "apply")
    assert [line.split()[1] for line in vgpus()] == ["nvidia-233", "nvidia-234", "nvidia-602", "1156"]
    assert vgpus()[0] == made[0]
    site.must("changed", "undo")
    assert vgpus() == made
    site.must("changed", "undo", "--reboot")
    assert "the vGPU manager stays installed" in site.last_output
    assert vgpus() == []
    assert guest.sh("cat /sys/bus/pci/devices/*/sriov_numvfs; ls /sys/kernel/iommu_groups").split() == [
        "0",
        "0",
    ]
