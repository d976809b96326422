"""Which mounts count as shared. tests/lab/test_chart.py has real ones."""

import pytest

from gpuyard.deploy.shared_folders import SharedFolder, network_sharing, parse_mounts


def host(*mounts, exports=()):
    lines = ["Welcome to gpu01", "mount 1 0 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for each in mounts:
        path, kind, source, options, *_ = (*each.split(), "rw")
        lines.append(f"mount 2 1 0:50 / {path} {options},relatime shared:2 master:3 - {kind} {source} rw")
    return parse_mounts("\n".join([*lines, *(f"export {each}\t*(rw,root_squash)" for each in exports)]))


def sharing(*hosts):
    return network_sharing({f"gpu0{number}": each for number, each in enumerate(hosts, 1)})


def test_the_same_source_everywhere():
    mounts = (
        "/home autofs systemd-1",
        "/home nfs4 files:/export/home",
        "/data\\040sets lustre 10.0.0.1@o2ib:/data ro",
        "/opt/apps nfs files:/apps",
    )
    found = sharing(host(*mounts), host(*mounts))
    assert found.folders == [("/data sets", True), ("/home", False), ("/opt/apps", False)]
    assert found.notes == []


@pytest.mark.parametrize(
    "path", ["/opt", "/usr/local", "/etc/ssl", "/root", "/var/lib/kubelet/pods/a", "/net"]
)
def test_system_folders_stay_out(path):
    assert sharing(host(f"{path} nfs4 files:/a"), host(f"{path} nfs4 files:/a")) == ([], {})


def test_equal_local_disks_are_not_shared():
    assert sharing(host("/scratch xfs /dev/nvme0n1"), host("/scratch xfs /dev/nvme0n1")) == ([], {})


def test_a_host_that_lacks_the_folder_is_named():
    usual = host("/home nfs4 files:/home")
    for odd in (
        host(),
        host("/home nfs4 other:/home"),
        host("/home ext4 /dev/sdb1"),
        host(exports=["/data"]),
    ):
        found = sharing(usual, odd, usual)
        assert found == ([], {"/home": ["gpu02"]})
        assert "not shared by gpu02" in found.notes[0]


def test_one_host_may_be_the_file_server():
    assert sharing(host(exports=["/home"]), host("/home nfs4 gpu01:/home")).folders == [SharedFolder("/home")]
    # Its own /home is then another folder than the one that it serves.
    assert sharing(host(exports=["/export/home"]), host("/home nfs4 gpu01:/export/home")).folders == []


def test_an_automounted_home():
    found = sharing(
        host("/home autofs auto.home", "/home/user1 nfs4 files:/user1"), host("/home autofs auto.home")
    )
    assert found == ([SharedFolder("/home")], {})
