"""For each platform, a stand-in service with dummy credentials for it."""

import json
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.platforms.compute_hosts import t4_host
from tests.platforms.empty_accounts import write_clouds
from tests.platforms.services.openstack import OpenStack

OWNED = ("ins-1a2b3c4d", "ins-5e6f7a8b")


@cache
def dummy_key():
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def google_key(folder, service):
    account = {
        "type": "service_account",
        "client_email": "test@example.org",
        "token_uri": f"{service.url}/token",
    }
    (folder / "key").write_text(json.dumps({**account, "private_key": dummy_key().decode()}))
    return folder / "key"


@pytest.fixture
def google(serve, tmp_path, monkeypatch):
    from tests.platforms.services.google import Google  # Its SDK takes seconds to import.

    made = serve(Google)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(google_key(tmp_path, made)))
    return made


@pytest.fixture
def tke(serve, monkeypatch):
    from tests.platforms.services.tencent import Tencent

    monkeypatch.setenv("TENCENTCLOUD_SECRET_ID", "dummy-id")
    monkeypatch.setenv("TENCENTCLOUD_SECRET_KEY", "dummy-key")
    made = serve(Tencent)
    for instance in OWNED:
        made.add_machine(instance, InstanceType="GN10Xp.2XLARGE40")
    return made


@pytest.fixture
def cloud(cli, serve, monkeypatch):
    made = serve(OpenStack)
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(write_clouds(cli.folder, made)))
    for name in ("cmp01", "cmp02"):
        t4_host(cli.folder / "saved" / name)
    Path("t.tok").write_text("dummy.licence.token")
    cli.example("yaook", 'licence_token = "t.tok"')
    return made


class Programs:
    def __init__(self, folder):
        self.path = folder / "state.json"
        state = {"version": "1.20.0-build.52", "cluster": None, "profiles": {}, "release": None, "nodes": {}}
        self.path.write_text(json.dumps({**state, "ending": "succeeded", "faults": {}, "calls": []}))
        source = (Path(__file__).parent / "services/tkgi_programs.py").read_text()
        for name in ("tkgi", "helm", "kubectl"):
            (folder / name).write_text(f"#!{sys.executable} {'-IS' if name == 'tkgi' else '-I'}\n{source}")
            (folder / name).chmod(0o755)

    def __getitem__(self, key):
        return json.loads(self.path.read_text())[key]

    @contextmanager
    def changed(self):
        state = json.loads(self.path.read_text())
        yield state
        self.path.write_text(json.dumps(state))

    def set(self, **fields):
        with self.changed() as state:
            state |= fields

    def writes(self):
        return [each for each in self["calls"] if each.startswith(("create", "update", "upgrade", "apply"))]


@pytest.fixture
def tkgi(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("STAND_IN_STATE", str(folder / "state.json"))
    return Programs(folder)
