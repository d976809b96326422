"""Reaching a real sshd, this machine and a chroot."""

import hashlib
import os
import shutil
import signal
import threading
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard.common.errors import HostError, HostLostError
from gpuyard.common.host_names import parse_target
from gpuyard.common.parallel import ignore_interrupts, in_parallel
from gpuyard.remote.ssh import Login, open_transport
from gpuyard.remote.transport import PasswordNeededError
from tests.hosts.site import Container, Site
from tests.support.requirements import require_root
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("one lab at a time")

COUNT_LOGINS = "journalctl --sync; journalctl -u ssh | grep -c Accepted"


@pytest.fixture(scope="module")
def host(tmp_path_factory, host_root):
    with closing(Site(tmp_path_factory.mktemp("site"))) as site:
        yield Container(site, host_root, "gpu01").wait()


def connect(host, name="gpu01", **login):
    login = {"config": str(host.site.folder / "ssh_config"), **login}
    return closing(open_transport(parse_target(name), Login(**login)))


def test_scripts_run_as_root_over_one_connection(host):
    with connect(host) as transport:
        before = transport.run(COUNT_LOGINS)
        assert transport.run("id -u; echo é >&2") == "0\né\n"
        assert transport.run(COUNT_LOGINS) == before
        transport.close()
        assert int(transport.run(COUNT_LOGINS)) == int(before) + 1


def test_a_failure_a_timeout_and_a_lost_connection_are_told_apart(host):
    with connect(host) as transport:
        with pytest.raises(HostError, match=r"^no good$") as failure:
            transport.run("set -e; echo no good; (exit 255); echo never")
        assert failure.type is HostError
        with pytest.raises(HostError, match="did not finish within"):
            transport.run("sleep 60", timeout_s=0.2)
        with pytest.raises(HostLostError):
            transport.run(
                "echo some output; kill -KILL $(grep -als '^sshd: admin' /proc/[0-9]*/cmdline | cut -d/ -f3); sleep 60"
            )
        assert transport.run("echo back") == "back\n"


def test_the_ssh_settings_win_over_the_users_config(host, tmp_path):
    folder = tmp_path / 'my "100%" keys'
    folder.mkdir()
    paths = {name: str(shutil.copy(host.site.folder / name, folder)) for name in ("key", "known_hosts")}
    config = folder / "config"
    config.write_text(
        f"User nobody\nPort 1\nStrictHostKeyChecking no\nUserKnownHostsFile {tmp_path}/none\n"
        "RequestTTY force\nRemoteCommand tmux\nLogLevel QUIET\n"
    )
    login = {"user": "admin", "port": host.port, "config": str(config), **paths}
    with connect(host, "127.0.0.1", **login) as transport:
        assert transport.run("uname -n") == "gpu01\n"
    (tmp_path / "other").write_text(f"[127.0.0.1]:{host.port} {(host.site.folder / 'key.pub').read_text()}")
    for change, remedy in (
        ({"known_hosts": None}, "not in known_hosts"),
        ({"known_hosts": str(tmp_path / "other")}, "differs from the one in known_hosts"),
        ({"user": "stranger"}, "refused the login"),
    ):
        with (
            connect(host, "127.0.0.1", **login | change) as transport,
            pytest.raises(HostLostError, match=remedy),
        ):
            transport.run("true")
    assert not (tmp_path / "none").exists()


def test_a_jump_host_in_the_users_config_is_used(host, tmp_path):
    own = (host.site.folder / "ssh_config").read_text()
    (tmp_path / "config").write_text(own + own.replace("Host gpu01", "Host inner\n ProxyJump gpu01"))
    with connect(host) as direct, connect(host, "inner", config=str(tmp_path / "config")) as transport:
        before = int(direct.run(COUNT_LOGINS))
        assert int(transport.run(COUNT_LOGINS)) == before + 2


def test_a_file_is_streamed_behind_a_sudo_password_that_no_command_line_shows(host, tmp_path):
    host.sh(
        "useradd -m other; echo 'other:pa$$ word' | chpasswd; echo 'other ALL=(ALL) ALL' > /etc/sudoers.d/other"
    )
    source, destination = tmp_path / "image", "/tmp/it's $(an) image"
    source.write_bytes(os.urandom(1 << 20) * 24)
    with connect(host, "other@gpu01") as transport:
        with pytest.raises(PasswordNeededError):
            transport.run("true")
        transport.sudo_password = "pa$$ word"
        assert "pa$$" not in transport.run("cat /proc/[0-9]*/cmdline 2> /dev/null || :")
        tracemalloc.start()
        transport.put(source, destination, "640")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 << 20
        found = transport.run("cat /tmp/it* | sha256sum; stat -c '%a %U %n' /tmp/it*")
    assert found == f"{hashlib.sha256(source.read_bytes()).hexdigest()}  -\n640 root {destination}\n"


def test_a_file_that_does_not_arrive_whole_replaces_nothing(tmp_path):
    require_root()
    (tmp_path / "image").write_text("old")
    # This file's size is 0 and it has content, as if it had changed while it was sent.
    with pytest.raises(HostError):
        open_transport(parse_target("localhost"), Login()).put(Path("/proc/version"), str(tmp_path / "image"))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("image", "old")]


def test_a_chroot_is_entered(host_root):
    transport = open_transport(parse_target(f"@chroot{host_root}"), Login())
    assert transport.run("stat -c %i /") == f"{host_root.stat().st_ino}\n"


def test_ctrl_c_stops_the_work_lets_it_clean_up_and_starts_no_more(host):
    def work(number):
        with connect(host) as transport:
            try:
                transport.run(f"touch /run/work-{number}; sleep 600")
            finally:
                ignore_interrupts()
                transport.run(f"mv /run/work-{number} /run/work-{number}-cleaned")

    def press_ctrl_c():
        until(lambda: host.attempt("ls /run/work-0 /run/work-1").returncode == 0)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        in_parallel(work, range(3), at_once=2)
    signal.signal(signal.SIGINT, handler)
    assert host.sh("cd /run; ls work-*").split() == ["work-0-cleaned", "work-1-cleaned"]


def test_a_missing_ssh_is_one_clear_error(site):
    site.spec("", ["gpu01", "gpu02"])
    result = site("plan", env={**os.environ, "PATH": str(site.folder)})
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "install OpenSSH's client" in result.stderr
