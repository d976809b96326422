"""Admitting users and logging in, on a real shared server with TLS. Its jobs are held, so none runs."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuyard.batch.storage import accounts
from gpuyard.batch.storage.jobs import Store
from gpuyard.client import invitations
from gpuyard.client.connection import Connection
from gpuyard.client.disks import is_private
from gpuyard.client.saved_logins import logins_file, read_logins
from gpuyard.common.errors import ForbiddenError, GpuyardError, RefusedError
from tests.support.machines import FakeMachine
from tests.support.requirements import require_program
from tests.support.stores import prepare_database
from tests.support.waiting import until
from tests.support.yard import GPUYARD, Yard, assert_refused, gpuyard

# What `serve --in-cluster` does, without the cluster.
SERVE = """
import sys
from pathlib import Path
from gpuyard.jobs.home import Home
from gpuyard.server.main import Options, serve
from gpuyard.server.runner_choice import RunnerOptions
home = Home.private()
home.is_shared = True
tls = Path("own.pem"), Path("own.key")
options = Options(home, RunnerOptions(sys.argv[1]), ("127.0.0.1", int(sys.argv[2])), tls)
serve(options, lambda: print(flush=True))
"""
CONFIG = 'slots = 4\nmanagers = ["manager1"]\n[users.listed]\nuid = 4500\n'


class Server:
    def __init__(self, folder):
        self.yard = Yard(folder, None, CONFIG)
        self._machine = FakeMachine(folder / "machine")
        self._machine.nvidia("0000:04:00.0", "1eb8", "Tesla T4", 15360)
        for name in ("own", "other"):
            key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
            self.yard.out(f"openssl req -x509 {key} -out {name}.pem -subj /CN=no-such-name")
        self.certificate = (folder / "own.pem").read_text()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"https://127.0.0.1:{self._port}"
        self.start()

    def start(self):
        arguments = ("-c", SERVE, self._machine.root, self._port)
        self._process = self.yard.start(*arguments, program=sys.executable, stderr=None)
        assert self._process.stdout.readline() == "\n"

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def invite(self, name, **fields):
        code = self.yard.client.request_once("POST", f"/v1/users/{name}/invitation", fields, start=False)[
            "code"
        ]
        return invitations.Invitation(self.url, code, invitations.fingerprint_of(self.certificate))

    def log_in(self, name, **fields):
        login = invitations.accept(self.url, self.invite(name, **fields).code, self.certificate)
        return Connection.from_login(self.url, login)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require_program("openssl")
    made = Server(tmp_path_factory.mktemp("logins"))
    yield made
    made.stop()


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch, _own_environment):
    monkeypatch.delenv("GPUYARD_HOME")


def test_from_an_invitation_to_a_job_and_out_again(server, tmp_path):
    def as_colleague(*command, **options):
        variables = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path / "colleague")}
        return subprocess.run(
            [GPUYARD.with_name(command[0]), *command[1:]],
            env=variables,
            capture_output=True,
            text=True,
            **options,
        )

    server.log_in("admin1", administrator=True)
    line = gpuyard("admit", "user1", "--uid=4001", "--group=vision=5000").stdout
    assert re.fullmatch(r"gpuyard login https://[-\w.:/]+\n", line)
    assert "you are user1" in as_colleague("gpuyard", "login", "-", input=line).stderr
    file = tmp_path / "colleague/gpuyard/logins.json"
    assert file.stat().st_mode & 0o777 == 0o600
    job = as_colleague("qsub", "-terse", "-cwd", "-h", "-b", "y", "true", cwd=tmp_path).stdout.strip()
    assert Connection.from_environment().request("GET", f"/v1/jobs/{job}")["owner"] == "user1"
    assert re.search(r"user1 +4001 +user +1 +-", gpuyard("users").stdout)

    login = json.loads(file.read_text())["logins"][server.url]
    assert as_colleague("gpuyard", "logout").returncode == 0
    assert not file.exists()
    with pytest.raises(GpuyardError, match="revoked"):
        Connection.from_login(server.url, login).request("GET", "/v1/server")


def test_the_dashboard_uses_the_login(server):
    server.log_in("user7")
    command = [GPUYARD, "dashboard", "--no-browser"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as relay:
        try:
            address, _, code = relay.stdout.readline().strip().partition("/dashboard/#login=")
            key = Connection(server.yard.home, url=address, token=code).request("POST", "/dashboard/login")[
                "key"
            ]
            assert (
                Connection(server.yard.home, url=address, token=key).request("GET", "/v1/server")["user"]
                == "user7"
            )
        finally:
            relay.terminate()


def test_an_invitation_works_once_and_is_no_token(server):
    stale, invitation = server.invite("user2"), server.invite("user2")
    with pytest.raises(GpuyardError, match="missing or revoked"):
        Connection.from_login(
            server.url, {"token": invitation.code, "certificate": server.certificate}
        ).request("GET", "/v1/jobs")
    token = invitations.accept(server.url, invitation.code, server.certificate)["token"]
    for code in (invitation.code, stale.code, token):
        with pytest.raises(GpuyardError, match="used or has expired"):
            invitations.accept(server.url, code, server.certificate)
    assert read_logins()["logins"][server.url]["token"] == token


@pytest.mark.both_stores
def test_an_invitation_expires(tmp_path, monkeypatch):
    prepare_database(tmp_path / "jobs.db")
    store = Store(tmp_path / "jobs.db")
    with store.transaction():
        code = store.accounts.invite("user1").encode()
    assert store.accounts.invited_user(code) == "user1"
    later = time.time() + accounts.INVITATION_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert (store.accounts.invited_user(code), store.accounts.access("user1")["invited"]) == (None, False)
    store.close()


def test_another_certificate_gets_no_secret(server):
    other, invitation = (server.yard.folder / "other.pem").read_text(), server.invite("user3")
    with pytest.raises(RefusedError, match="another certificate"):
        invitations.fetch_certificate(invitation._replace(fingerprint=invitations.fingerprint_of(other)))
    with pytest.raises(GpuyardError, match="does not have the certificate"):
        invitations.accept(server.url, invitation.code, other)
    with pytest.raises(GpuyardError, match="certificate verify failed"):
        invitations.accept(server.url, invitation.code, None)
    assert invitations.accept(server.url, invitation.code, server.certificate)["user"] == "user3"


def test_only_administrators_manage_users(server):
    for name in ("user4", "manager1"):
        caller = server.log_in(name)
        for method, path in (("POST", "/root/invitation"), ("DELETE", "/user4/tokens"), ("GET", "")):
            with pytest.raises(ForbiddenError, match="only an administrator"):
                caller.request(method, f"/v1/users{path}", {} if method == "POST" else None)


def test_revoking_ends_logins_and_rights(server):
    logins = [server.log_in("admin2", administrator=True), server.log_in("admin2")]
    assert all(each.request("GET", "/v1/server")["manager"] for each in logins)
    open_invitation = server.invite("admin2")
    server.yard.client.request("DELETE", "/v1/users/admin2/tokens")
    for each in logins:
        with pytest.raises(GpuyardError, match="revoked"):
            each.request("GET", "/v1/server")
    with pytest.raises(GpuyardError, match="used or has expired"):
        invitations.accept(server.url, open_invitation.code, server.certificate)
    assert not server.log_in("admin2").request("GET", "/v1/server")["manager"]


def test_each_user_has_a_lasting_uid_of_their_own(server):
    def uids():
        return {each["name"]: each["uid"] for each in server.yard.client.request("GET", "/v1/users")["users"]}

    for name in ("new1", "listed"):
        server.invite(name)
    login, before = server.log_in("new2"), uids()
    assert (before["listed"], before["new2"] - before["new1"], before["new1"] >= 70000) == (4500, 1, True)
    login.submit({"command": ["true"], "hold": True})
    for name, uid, words in (
        ("new3", before["new1"], "new1 has the uid"),
        ("new3", 4500, "listed has the uid"),
        ("new3", os.geteuid(), "the server itself"),
        ("listed", 4501, "change it there"),
        ("new2", 4502, "has jobs under the uid"),
    ):
        with pytest.raises(RefusedError, match=words):
            server.invite(name, uid=uid)
    server.invite("new1")
    server.yard.client.request("POST", "/v1/server/reload")
    assert uids() == before
    server.stop()
    server.start()
    assert until(lambda: login.request("GET", "/v1/server")["user"]) == "new2"
    assert uids() == before


@pytest.mark.parametrize("name", ["GPUYARD_HOME", "GPUYARD_SNAPSHOT", "GPUYARD_ATTEMPT"])
def test_variables_come_before_the_login(server, monkeypatch, tmp_path, name):
    server.log_in("user5")
    assert Connection.from_environment().url == server.url
    monkeypatch.setenv(name, str(tmp_path))
    assert Connection.from_environment().remote is None


@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [
        ('{"version": 2}', 0o600, "from a newer gpuyard"),
        ('{"version": 1, "current": "a", "logins": {}}', 0o600, "is damaged"),
        ('{"version": 1, "current": "a", "logins": {"a": {"token": 3}}}', 0o600, "is damaged"),
        ("", 0o600, "is damaged"),
        ('{"version": 1, "current": null, "logins": {}}', 0o644, "chmod 600"),
    ],
)
def test_a_bad_file_is_named_and_costs_no_invitation(server, text, mode, words):
    file, invitation = Path(logins_file()), server.invite("user6")
    file.parent.mkdir(parents=True)
    file.write_text(text)
    file.chmod(mode)
    with pytest.raises(GpuyardError, match=words):
        invitations.accept(server.url, invitation.code, server.certificate)
    assert file.read_text() == text
    file.unlink()
    invitations.accept(server.url, invitation.code, server.certificate)


def test_links_as_people_paste_them():
    invitation = invitations.Invitation("https://[fd00::1]:30750/queue", "a-_" * 10 + "bc", "F" * 43)
    link = invitation.link
    for text in (link, f"<{link}>", f"gpuyard login {link}\r\n", f"{link[:50]}\n  {link[50:]}", f"{link}."):
        assert invitations.parse_link(text) == invitation
    with pytest.raises(RefusedError, match="typographic dash"):
        invitations.parse_link(link.replace("-", "\u2013"))
    assert_refused(gpuyard("login", link[:-1]), "not a whole invitation")


MOUNTS = """\
1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 0:40 / /data rw shared:7 - nfs4 files:/data rw
3 1 8:1 /team /my\\040work rw - ext4 /dev/sda1 rw
4 1 0:33 /home /var/home rw - btrfs /dev/sdb1 rw
5 2 8:3 / /data/cache rw - xfs /dev/sdc1 rw
"""


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("/home/user1", True),
        ("/var/home/user1", True),
        ("/data/cache/a", True),
        ("/database", True),
        ("/data/a", False),
        ("/my work/a", False),
        ("/export/a", False),
    ],
)
def test_which_folders_no_cluster_can_have(folder, expected):
    assert is_private(folder, MOUNTS, ["/export"]) == expected
