"""The tests' bundle: in the users' format, with parts from conda-forge and Debian in place of upstream's."""

import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from gpuyard.bundle.contents import CNI_PLUGINS, KUBERNETES_PROGRAMS, Bundle, Contents, HostKind
from gpuyard.bundle.oci import Image, Layer, add_file, add_folders, add_link, write_image
from gpuyard.bundle.packages import write_package_set
from gpuyard.bundle.stored import bundle_files
from tests.cluster.driver import build_driver_packages
from tests.support.image import own_images
from tests.tools.table import BASE_IMAGE, CLUSTER_HOST, CONDA, COREDNS, LAB

TOOLS = (CLUSTER_HOST, CONDA, LAB, BASE_IMAGE, COREDNS)
HOSTS = HostKind("debian-13", "x86_64")

_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_LOADER = "ld-linux-x86-64.so.2"
# This CoreDNS is older than two lines of kubeadm's Corefile.
_COREDNS = "grep -vE 'disable (success|denial)' $1 > /dev/shm/Corefile; exec coredns -conf /dev/shm/Corefile"


def _version(*command):
    return re.search(r"\d+\.\d+\.\d+", subprocess.check_output(command, text=True, stderr=subprocess.STDOUT))[
        0
    ]


class LocalParts(Bundle):
    architectures = ("x86_64",)

    def __init__(self, scratch, kubernetes=CONDA):
        self._scratch, self._kubernetes, self._own = scratch, kubernetes.folder / "bin", own_images()
        self.contents = Contents(
            kubernetes=_version(self._kubernetes / "kubelet", "--version"),
            containerd=_version(LAB.folder / "bin/containerd", "--version"),
            runc=_version(LAB.folder / "bin/runc", "--version"),
            cni_plugins=re.search(r"cni-plugins==([\d.]+)", _conda_lock())[1],
            helm=_version(LAB.folder / "bin/helm", "version", "--short"),
            image_repository="localhost/kubernetes",
            etcd_tag=f"{_version(LAB.folder / 'bin/etcd', '--version')}-0",
            coredns_tag=f"v{_version(COREDNS.folder / 'bin/coredns', '-version')}",
            pause_tag="3.10.1",
            gpuyard_image=self._own.gpuyard_name,
            job_image=self._own.job_name,
        )

    def program(self, name, architecture):
        if name in KUBERNETES_PROGRAMS:
            return self._kubernetes / name
        return (
            CONDA.folder / "lib/cni" / name if name in CNI_PLUGINS else LAB.folder / "bin" / name
        ).resolve()

    def image(self, name, architecture):
        component = name.rpartition("/")[2].partition(":")[0]
        path = self._scratch / f"{component}.tar"
        if name == self.contents.gpuyard_image:
            self._own.write_gpuyard_image(path, architecture)
        elif name == self.contents.job_image:
            self._own.write_job_image(path, architecture)
        else:
            programs, entry_point = self._recipe(component)
            layer = _write_layer(self._scratch / "layer.tar", programs)
            settings = {"Env": ["PATH=/usr/local/bin"], "Entrypoint": entry_point}
            write_image(path, name, Image(architecture, [layer], settings))
        return path

    def _recipe(self, component):
        busybox, debian = LAB.folder / "bin/busybox", CLUSTER_HOST.folder / "programs/usr"
        etcd = [*(LAB.folder / "trixie/usr/bin").glob("etcd*"), debian / "bin/etcdctl"]
        return {
            "pause": ([busybox], ["busybox", "sleep", str(2**31 - 1)]),
            "coredns": ([busybox, COREDNS.folder / "bin/coredns"], ["busybox", "sh", "-c", _COREDNS]),
            "etcd": (etcd, None),
            "kube-proxy": ([self._kubernetes / component, debian / "sbin/nft"], None),
        }.get(component, ([self._kubernetes / component], None))


def _conda_lock():
    return (Path(__file__).parents[1] / "tools/conda.lock").read_text()


def _write_layer(path, programs):
    """The programs, with Debian 13's libraries."""
    folders = [CLUSTER_HOST.folder / each / _LIBRARIES for each in ("root", "programs")]
    loader = folders[0] / _LOADER
    files = {f"usr/local/bin/{program.name}": program for program in programs} | {f"lib64/{_LOADER}": loader}
    # Without it nft lists protocols by number, and kube-proxy then deletes its own rules as unknown ones.
    files["etc/protocols"] = CLUSTER_HOST.folder / "root/etc/protocols"
    for program in programs:
        command = [loader, "--library-path", ":".join(map(str, folders)), "--list", program]
        listing = subprocess.run(command, capture_output=True, text=True).stdout
        for name, library in re.findall(r"^\s*([^/\s]+) => (/.*) \(0x", listing, re.MULTILINE):
            files[f"{_LIBRARIES}/{name}"] = Path(library)
    with tarfile.open(path, "w", copybufsize=1 << 20) as layer:
        add_folders(layer, [*files, "tmp/.keep"])
        for name, file in files.items():
            add_file(layer, name, file, 0o755)
        if "usr/local/bin/busybox" in files:
            add_link(layer, "usr/local/bin/grep", "busybox")
    return Layer.read(path)


def write_test_packages(path):
    """Debian's own packages for the cluster, and the stand-ins for NVIDIA's."""
    folder = path.with_suffix("")
    folder.mkdir()
    build_driver_packages(folder)
    for package in (CLUSTER_HOST.folder / "debs").glob("*.deb"):
        shutil.copy(package, folder)
    write_package_set(folder, path)
    return path


def write_test_bundle(folder, kubernetes=CONDA):
    """Fills a folder as unpacking a bundle's archive would."""
    scratch = folder / "scratch"
    scratch.mkdir(parents=True)
    parts = LocalParts(scratch, kubernetes)
    texts, files = bundle_files(
        parts, parts.architectures, {HOSTS: write_test_packages(scratch / "packages.tar")}
    )
    for name, text in texts.items():
        (folder / name).write_bytes(text)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (os.rename if file.is_relative_to(scratch) else shutil.copy)(file, folder / name)
    shutil.rmtree(scratch)
    return folder
