"""GCE and OpenStack from an empty account and back. Each is a stand-in whose VMs are bare hosts."""

import ctypes
import sys
import time

import pytest

from tests.cluster.host import BareHost
from tests.platforms import accounts
from tests.platforms.empty_accounts import spec_text, write_clouds
from tests.platforms.lifecycle import Administrator, live_through_it

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one lab at a time"), pytest.mark.timeout(3000)]

ADDRESSES = {"lab-system-1": "10.77.0.11", "lab-old-1": "10.77.0.12", "lab-new-1": "10.77.0.13"}
CONTROL_PLANE = ADDRESSES["lab-system-1"]
GPUS = 'gpu = "A100-80GB"\ngpus_per_node = 2\n'
GCLOUD = """
import os, socket, sys, threading
assert sys.argv[1:3] == ["compute", "start-iap-tunnel"] and "--listen-on-stdin" in sys.argv
assert os.path.exists(os.environ["CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE"])
tunnel = socket.create_connection(({addresses}[sys.argv[3]], int(sys.argv[4])))
def send():
    while data := os.read(0, 1 << 20):
        tunnel.sendall(data)
    os._exit(0)
threading.Thread(target=send, daemon=True).start()
while data := tunnel.recv(1 << 20):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
os._exit(0)
"""


class Hypervisor:
    def __init__(self, room):
        self._room, self._hosts = room, {}

    def boot(self, name, login_key):
        """Returns the host's own key, as its first boot would show it."""
        if name not in self._hosts:
            self._room.admit(name, 22, address=ADDRESSES[name])
            self._hosts[name] = host = BareHost(
                self._room, name, ADDRESSES[name], 2 * ("system" not in name), True
            )
            with (host.folder / "upper/etc/ssh/authorized").open("a") as authorized:
                authorized.write(f"{login_key}\n")
            host.start()
        return (self._room.folder / "host-key.pub").read_text().strip()

    def ending(self, delete, name_in):
        """Wraps a service's way of deleting a VM."""

        def delete_and_power_off(request, *names):
            self._hosts[name_in(*names)].power_off()
            return delete(request, *names)

        return delete_and_power_off


@pytest.fixture
def hypervisor(machine_room):
    """This thread joins the hosts' network, and so do the stand-ins and the commands that it starts."""

    def enter(namespace):
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{machine_room.switch.pid}/ns/net") as rooms:
        enter(rooms)
        yield Hypervisor(machine_room)
        enter(own)


def live(platform, service, pool, room, bundle, folder, variables):
    more = f'[ssh]\nuser = "admin"\n[queue.settings.kubernetes]\ncpus_per_slot = 0.25\n{room.SETTINGS}'
    specs = [
        spec_text(platform, service, {name: f'{GPUS}{pool}\ntaints = ["{name}=yes:NoSchedule"]'}, more)
        for name in ("old", "new")
    ]
    addresses = [
        ("127.0.0.1", service.port),
        *((each, port) for each in ADDRESSES.values() for port in (6443, 30750)),
    ]
    try:
        user = Administrator(folder, bundle, addresses, variables)
        live_through_it(user, specs, ("lab-old-1", "lab-new-1"), service.contents, "gpu=2,gpu_type=a100")
    except BaseException:
        print(*service.crashes, *(host.report() for host in room.hosts))
        raise
    finally:
        service.close()
    assert service.crashes == []


def test_gce(machine_room, hypervisor, bundle, tmp_path, monkeypatch):
    from tests.platforms.services import google as module
    from tests.platforms.services.google_project import GoogleProject

    monkeypatch.setattr(module, "OPERATION_S", 0)
    google = GoogleProject(time.time)
    google.address = CONTROL_PLANE
    google.delete_instance = hypervisor.ending(google.delete_instance, lambda zone, name: name)

    def boot(name):
        instance = google.instances["us-central1-a", name]
        assert instance["networkInterfaces"][0]["accessConfigs"] == []
        user, _, key = instance["metadata"]["items"][0]["value"].partition(":")
        assert user == "admin"
        return hypervisor.boot(name, key)

    google.host_key_of = boot
    (programs := tmp_path / "bin").mkdir()
    (programs / "gcloud").write_text(f"#!{sys.executable} -IS\n{GCLOUD.format(addresses=ADDRESSES)}")
    (programs / "gcloud").chmod(0o755)
    variables = {
        "GOOGLE_APPLICATION_CREDENTIALS": str(accounts.google_key(tmp_path, google)),
        "PATH": str(programs),
    }
    live("gce", google, 'image = "family/own"', machine_room, bundle, tmp_path, variables)


def test_openstack(machine_room, hypervisor, bundle, tmp_path, monkeypatch):
    from tests.platforms.services import openstack as module
    from tests.platforms.services.openstack_project import OpenStackProject

    monkeypatch.setattr(module, "BUILD_S", 0)
    cloud = OpenStackProject(time.time)
    cloud.address, cloud.address_of = CONTROL_PLANE, lambda server: ADDRESSES[server["name"]]
    cloud.delete_server = hypervisor.ending(cloud.delete_server, lambda key: cloud.servers[key]["name"])
    cloud.host_key_of = lambda name: hypervisor.boot(
        name, *cloud.cloud_config(name)["users"][1]["ssh_authorized_keys"]
    )
    pool = 'use = "passthrough"\nimage = "debian-13"\nmachine = "g1"'
    live(
        "yaook",
        cloud,
        pool,
        machine_room,
        bundle,
        tmp_path,
        {"OS_CLIENT_CONFIG_FILE": str(write_clouds(tmp_path, cloud))},
    )
