"""A made-up host whose GPUs break and can be repaired.

gpuyard takes its folder for the host's root, as in a pod, and runs every program in a chroot of it. Only
stand-ins are there, so no reset or reboot can reach the machine that runs the tests.
"""

import atexit
import itertools
import os
import shutil
import subprocess
import tempfile
import uuid
from functools import cache
from pathlib import Path

from tests.support.machines import FakeMachine
from tests.support.requirements import require_program, require_root

PROGRAMS = ("nvidia-smi", "nvidia-ctk", "nvidia-bug-report.sh", "amd-smi", "systemctl")
_LIBRARIES = {"libnvidia-ml.so.1": "nvml", "libcuda.so.1": "cuda", "libOpenCL.so.1": "opencl"}
# A reader takes whole records, as it does from /dev/kmsg.
_RECORD_BYTES = 256
_hosts_made = itertools.count()


@cache
def stand_ins(gpus):
    """A folder with the libraries, and the file `program`, which is each of PROGRAMS."""
    require_program("gcc")
    folder, sources = Path(tempfile.mkdtemp()), Path(__file__).parent
    atexit.register(shutil.rmtree, folder)
    for name, source in _LIBRARIES.items():
        options = [f"-DGPUS={gpus}", "-shared", "-fPIC", f"-Wl,-soname,{name}"]
        subprocess.run(["gcc", *options, "-o", folder / name, sources / f"{source}_stand_in.c"], check=True)
    subprocess.run(
        ["gcc", "-static", "-w", "-o", folder / "program", sources / "repair_programs.c"], check=True
    )
    return folder


class RepairableHost(FakeMachine):
    """It has A100s, or with `amd` MI210s of which the first two are an XGMI hive."""

    def __init__(self, root, gpus=4, amd=False):
        require_root()
        super().__init__(root)
        # The locks on GPUs are for the whole machine, so no two hosts have the same addresses.
        domain = 0x10000 + os.getpid() * 64 + next(_hosts_made) % 64
        self.variables = {
            "GPUYARD_HOST_MOUNT": str(root),
            "GPUYARD_SNAPSHOT": "",
            "STAND_IN_DOMAIN": f"{domain:x}",
        }
        self.addresses = [f"{domain:x}:{0xA0 + index:x}:00.0" for index in range(gpus)]
        self._is_amd, self._sequence = amd, itertools.count(1)
        for index, address in enumerate(self.addresses):
            self.state(index).mkdir(parents=True)
            if amd:
                self.amd(address, "740f", 64, xgmi_to={0: [2], 1: [1]}.get(index, ()))
                node = root / f"sys/class/kfd/kfd/topology/nodes/{index + 1}/properties"
                node.write_text(node.read_text().replace("domain 0", f"domain {domain}"))
            else:
                self.pci(address, "10de:20b5", "0302", driver="nvidia")
                self.node(f"nvidia{index}", "nvidia", index)
        for folder in ("opt/driver", "usr/bin", "tmp", "run"):
            (root / folder).mkdir(parents=True)
        for name in ["libOpenCL.so.1"] if amd else ["libnvidia-ml.so.1", "libcuda.so.1"]:
            shutil.copy(stand_ins(gpus) / name, root / "opt/driver")
        shutil.copy(stand_ins(gpus) / "program", root / "usr/bin")
        for name in PROGRAMS:
            (root / "usr/bin" / name).symlink_to("program")
        self.write("etc/ld.so.conf", "/opt/driver")
        subprocess.run(["ldconfig", "-r", root], check=True)
        self.write("dev/null", "")
        self.boot()

    def state(self, index, name=""):
        """The file that gives a GPU a state, such as `persistence`, `mig`, `worn` or `lost`."""
        return (
            self.root
            / "stand-in"
            / (self.addresses[index] if self._is_amd else f"GPU-stand-in-{index}")
            / name
        )

    def switch(self, name):
        return self.root / "stand-in" / name

    def log(self, line):
        with (self.root / "dev/kmsg").open("ab", buffering=0) as log:
            log.write(f"4,{next(self._sequence)},1,-;{line}".ljust(_RECORD_BYTES - 1).encode() + b"\n")

    def fault(self, index, xid=119, cure="reset", symptom="flip"):
        """It computes wrongly, or with `stuck` its memory fails, until a `reset`, a `reboot` or for ever."""
        self.state(index, symptom).touch()
        if cure:
            self.state(index, f"cured-by-{cure}").touch()
        address = self.addresses[index]
        if self._is_amd:
            self.write(f"sys/bus/pci/devices/{address}/ras/umc_err_count", "ue: 2\nce: 0")
            self.log(f"amdgpu {address}: amdgpu: 2 uncorrectable hardware errors detected in umc block")
        else:
            self.log(f"NVRM: Xid (PCI:{address[:-2]}): {xid}, pid=1, name=python, made up")

    def is_broken(self, index):
        return self.state(index, "flip").exists() or self.state(index, "stuck").exists()

    def calls(self, word=""):
        file = self.switch("calls")
        return [line for line in (file.read_text().splitlines() if file.exists() else ()) if word in line]

    def wants_reboot(self):
        return self.switch("reboot-wanted").exists()

    def boot(self):
        """Do what a reboot does to the machine. The caller ends gpuyard's processes first."""
        self.write("proc/sys/kernel/random/boot_id", uuid.uuid4())
        (self.root / "dev/kmsg").write_bytes(b"")
        self.switch("reboot-wanted").unlink(missing_ok=True)
        for index in range(len(self.addresses)):
            cures = [each.name for each in self.state(index).glob("cured-by-*")]
            forgotten = ["persistence", "mig", "mig-mode", "one-instance"]
            for name in (*forgotten, *cures, *(["flip", "stuck", "lost"] if cures else [])):
                self.state(index, name).unlink(missing_ok=True)

    def hold(self, index):
        """Start a process that has the GPU open, and that this host's /proc shows."""
        node = f"dri/renderD{128 + index}" if self._is_amd else f"nvidia{len(self.addresses) - 1 - index}"
        with (self.root / "dev" / node).open() as device:
            process = subprocess.Popen(["sleep", "600"], stdin=device)
        (self.root / f"proc/{process.pid}").symlink_to(f"/proc/{process.pid}")
        return process
