"""The server's life, its home, and who may talk to it."""

import json
import os
import re
import socket
import stat
import sys
from pathlib import Path

import httpx2
import pytest

from gpuyard.common.errors import GpuyardError
from gpuyard.jobs import home as home_module
from gpuyard.jobs.home import Home
from gpuyard.server.listeners import listen_on_tcp
from tests.support.machines import three_vendor_box
from tests.support.requirements import require_root
from tests.support.waiting import until
from tests.support.yard import assert_refused

NOBODY = 65534


@pytest.mark.sqlite_only
def test_serve_counts_slots_keeps_its_home_to_itself_and_stops(yard):
    server = yard.serve("--slots", 1)
    assert_refused(yard("serve"), "already running", "gpuyard stop")
    yard.hold("first")
    yard.hold("second", "--gpus", 0)
    assert yard.job("second")["reason"] == "needs 1 CPU slot; 0 of 1 free"
    assert stat.S_IMODE(yard.home.path.stat().st_mode) == 0o700
    assert stat.S_IMODE(yard.home.socket.stat().st_mode) & 0o077 == 0
    assert yard("stop").returncode == server.wait() == 0


def test_slots_default_to_the_usable_cores(new_yard, box):
    yard = new_yard(box, config="")
    yard("jobs", preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}))
    assert yard.client.request("GET", "/v1/server")["slots"] == 1


def test_stop_starts_no_server(yard):
    result = yard("stop")
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, "gpuyard: no server is running")
    assert not yard.home.database.exists()


def test_a_server_started_on_demand_ends_once_idle(new_yard, box):
    yard = new_yard(box, config="idle_exit_s = 2")
    job = yard.hold("job")
    yard.release("job")
    assert job.wait() == 0
    until(lambda: not yard.home.has_server())
    assert yard.job("job")["state"] == "succeeded"


def test_a_home_may_have_a_path_longer_than_a_sockets(yard):
    variables = {"GPUYARD_HOME": str(yard.folder / ("long" * 40))}
    try:
        assert yard("run", "echo", "ran", variables=variables).stdout == "ran\n"
    finally:
        yard("stop", variables=variables)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("slot = 4", "did you mean slots?"),
        ("slots = 0", "slots"),
        ("slots: 4", ":1: not valid TOML"),
        ("version = 2", "version"),
    ],
)
def test_a_bad_config_reaches_the_user_as_one_line(new_yard, box, config, words):
    assert_refused(new_yard(box, config=config)("run", "true"), "config.toml", words)


def test_a_bad_snapshot_reaches_the_user_as_one_line(new_yard, tmp_path):
    (tmp_path / "empty").touch()
    assert_refused(new_yard(tmp_path / "empty")("run", "true"), "empty")


def test_a_client_is_told_which_hardware_its_server_has(yard, tmp_path):
    yard.serve()
    assert "simulated hardware" in yard("run", "true", variables={"GPUYARD_SNAPSHOT": ""}).stderr
    other = {"GPUYARD_SNAPSHOT": str(three_vendor_box(tmp_path / "other"))}
    assert_refused(yard("run", "true", variables=other), "the server uses", "gpuyard stop")


def test_the_default_home_is_per_host_local_and_apart_for_pretend_hardware(monkeypatch, tmp_path):
    monkeypatch.delenv("GPUYARD_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    real = Home.private().path
    assert real == tmp_path / "gpuyard" / socket.gethostname()
    monkeypatch.setenv("GPUYARD_SNAPSHOT", "capture.txt")
    assert Home.private().path != real
    monkeypatch.delenv("GPUYARD_SNAPSHOT")
    monkeypatch.setattr(home_module, "LOCAL_FILE_SYSTEMS", ())
    assert Home.private().path == Path(f"/var/tmp/gpuyard-{os.geteuid()}")


def test_a_folder_that_others_can_write_is_refused_and_not_changed(yard):
    yard.home.path.chmod(0o1777)
    assert_refused(yard("jobs"), "other users", "GPUYARD_HOME")
    assert stat.S_IMODE(yard.home.path.stat().st_mode) == 0o1777


def test_another_users_home_is_refused(yard):
    require_root()
    os.chown(yard.home.path, NOBODY, NOBODY)
    assert_refused(yard("jobs"), "belongs to another user")


def test_a_client_sends_nothing_to_another_users_server(yard):
    require_root()
    with socket.socket(socket.AF_UNIX) as impostor:
        yard.home.at_socket(impostor.bind)
        os.seteuid(NOBODY)
        try:
            impostor.listen()
        finally:
            os.seteuid(0)
        assert_refused(yard("run", "true"), "belongs to nobody")
        with impostor.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_a_private_server_knows_its_peer_and_serves_no_other_user(yard):
    require_root()
    yard.serve()
    yard.home.path.chmod(0o711)
    yard.home.socket.chmod(0o666)
    with socket.socket(socket.AF_UNIX) as connection:

        def connect_as_nobody(address):
            os.seteuid(NOBODY)
            try:
                connection.connect(address)
            finally:
                os.seteuid(0)

        yard.home.at_socket(connect_as_nobody)
        connection.sendall(b"GET /v1/jobs HTTP/1.0\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 403")


@pytest.fixture
def url(yard):
    yard.serve("--listen", "127.0.0.1:0")
    port = until(lambda: re.search(r"port (\d+)", (yard.folder / "serve.log").read_text()))[1]
    return f"http://127.0.0.1:{port}"


def test_tcp_needs_a_token_that_is_stored_hashed_and_can_be_revoked(yard, url, tmp_path):
    token = yard("token", "create", "laptop").stdout.strip()
    remote = {"GPUYARD_SERVER": url, "GPUYARD_TOKEN": token, "GPUYARD_HOME": str(tmp_path / "unused")}
    result = yard("run", "sh", "-c", "echo far; exit 3", variables=remote)
    assert (result.returncode, result.stdout) == (3, "far\n")
    assert not (tmp_path / "unused").exists()
    assert not any(token.encode() in path.read_bytes() for path in yard.home.path.glob("jobs.db*"))
    assert httpx2.get(f"{url}/v1/jobs", trust_env=False).status_code == 401
    assert_refused(yard("token", "create", variables=remote), "a token does not allow this")
    assert_refused(yard("jobs", variables={**remote, "GPUYARD_TOKEN": ""}), "needs GPUYARD_TOKEN")
    assert [each["name"] for each in json.loads(yard("token", "list", "--json").stdout)["tokens"]] == [
        "laptop"
    ]
    assert yard("token", "revoke", 1).returncode == 0
    assert_refused(yard("jobs", variables=remote), "revoked")


def test_answers_over_tcp_are_not_held_back():
    with (
        listen_on_tcp("127.0.0.1", 0, has_tls=False) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_only_loopback_is_served_without_tls(yard):
    assert_refused(yard("serve", "--listen", "0.0.0.0:0"), "loopback", "TLS")
    assert yard("serve", "--listen", "8750").returncode == 2


def test_the_api_refuses_bad_requests_and_stores_a_repeated_one_once(yard, url):
    token = yard.client.request("POST", "/v1/tokens", {"name": "test"})["token"]
    with httpx2.Client(
        base_url=f"{url}/v1", headers={"Authorization": f"Bearer {token}"}, trust_env=False
    ) as api:
        job = {"command": [sys.executable, "-V"], "cwd": "/"}
        changes = [
            {"command": []},
            {"command": ["a\0"]},
            {"cwd": "here"},
            {"environment": {"A=B": ""}},
            {"gpu": 1},
        ]
        changes += [{"name": "\ud800"}, {"command": ["\ud800"]}, {"\ud800": 1}]
        for change in changes:
            response = api.post(
                "/jobs", content=json.dumps(job | change), headers={"Content-Type": "application/json"}
            )
            assert (response.status_code, list(response.json())) == (422, ["error"])
        assert api.post("/jobs", json=job | {"gpus": 9}).status_code == 409
        assert api.get(f"/jobs/{2**70}").status_code == 422
        assert api.get("/jobs/1").status_code == 404
        ids = [api.post("/jobs", json=job, headers={"Idempotency-Key": key}).json()["id"] for key in "aab"]
        assert ids == [1, 1, 2]
        assert "/v1/jobs/{job}/output" in api.get("/openapi.json").json()["paths"]


def test_an_oversized_request_is_refused(yard):
    with pytest.raises(GpuyardError, match="limit of 8 MiB"):
        yard.client.submit({"command": ["x" * (9 << 20)], "cwd": "/"})
    with yard.client.open(start=False) as connection:
        connection.sendall(b"POST /v1/jobs HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 411")
