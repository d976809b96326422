"""A QEMU guest with real GRUB, a real kernel and an emulated IOMMU. It has no Python, and no way out."""

import io
import subprocess
import tarfile

from tests.hosts.site import SshHost, free_port
from tests.support.waiting import until

# What the guest sees at this address is the site's folder `www`, behind a password.
WEB = "http://team:s3cret@10.0.2.100"


def slot(number):
    return f"pcie-root-port,id=slot{number},chassis={number}"


def sriov_card(number):
    functions = "sriov_max_vfs=4,sriov_vq_flexible=8,sriov_vi_flexible=4,max_ioqpairs=10,msix_qsize=6"
    return [
        slot(number),
        f"nvme-subsys,id=sub{number}",
        f"nvme,bus=slot{number},serial={number},subsys=sub{number},{functions}",
    ]


class Guest(SshHost):
    def __init__(self, site, images, devices, options=()):
        super().__init__(site, "guest")
        folder, port = site.folder, free_port()
        site.admit(self.name, port)
        with tarfile.open(folder / "site.tar", "w") as archive:
            for path, text in site.login_files(22).items():
                member = tarfile.TarInfo(path)
                member.size, member.mode = len(text), 0o600 if "site_key" in path else 0o644
                archive.addfile(member, io.BytesIO(text.encode()))
        (folder / "www").mkdir()
        (folder / "httpd.conf").write_text("/:team:s3cret\n")
        disk = folder / "disk.qcow2"
        subprocess.run(
            ["qemu-img", "create", "-qf", "qcow2", "-Fraw", "-b", images / "disk.img", disk], check=True
        )
        web = f"guestfwd=tcp:10.0.2.100:80-cmd:busybox httpd -i -h {folder}/www -c {folder}/httpd.conf"
        devices = [*devices, "virtio-blk-pci,drive=disk,bootindex=1", "virtio-net-pci,netdev=net,romfile="]
        command = [
            *(
                "qemu-system-x86_64",
                "-machine",
                "q35",
                "-accel",
                "tcg",
                "-m",
                "1024",
            ),
            *("-nodefaults", "-display", "none", "-serial", f"file:{folder}/console.log"),
            *("-fw_cfg", f"name=opt/site,file={folder}/site.tar", "-drive", f"file={disk},if=none,id=disk"),
            *("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22,{web}"),
            *(word for device in devices for word in ("-device", device)),
            *options,
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        until(lambda: self.boot_id() or self._process.poll() is not None, timeout_s=600)
        assert self._process.poll() is None

    def stop(self):
        self._process.kill()
        self._process.wait()
