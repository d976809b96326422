"""The system service and its users."""

import json
import signal

import pytest

from tests.support.machines import a100_box
from tests.support.requirements import require_program
from tests.support.shared_machine import SharedMachine
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("shared")

CONFIG = """
slots = 8
managers = ["@ops"]
[projects.vision]
groups = ["vision"]
[queues."vision.q"]
groups = ["vision"]
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    a100_box(folder / "box")
    made = SharedMachine(folder, CONFIG)
    yield made
    made.close()


def submit(machine, user, options):
    return int(machine.out(user, f"qsub -terse -cwd {options}").split()[0])


def test_a_job_and_the_opening_of_its_files_have_only_its_owners_rights(machine):
    script = "id; grep CapEff /proc/self/status; echo to > /dev/stderr; cat"
    result = machine.sh("alice", f"echo in | gpuyard run sh -c '{script}'")
    assert result.stdout == (
        "uid=2001(alice) gid=2001(lab) groups=2001(lab),2002(vision)\nCapEff:\t0000000000000000\nin\n"
    )
    assert result.stderr.endswith("to\n")
    assert (
        machine.out("bob", "echo 'echo $HOME' | qsub -sync y -cwd -o out >&2; stat -c %U out; cat out")
        == "bob\n/home/bob\n"
    )
    assert list((machine.folder / "tmp").glob("*gpuyard*")) == []
    for options in ("-o /etc/made", "-i /etc/shadow", "-wd /home/alice", "-o link"):
        result = machine.sh("bob", f"ln -sf /etc/made link; qsub -sync y -cwd {options} -b y true")
        assert (result.returncode, "Permission denied" in result.stderr) == (1, True)
    machine.out(
        "bob",
        "qdel -u bob; test ! -e /etc/made; test ! -e ~/.local/state/gpuyard; ! ls /var/lib/gpuyard/batch",
    )


def test_users_see_each_others_jobs_but_cant_read_or_change_them(machine):
    job = machine.out(
        "alice", "echo 'echo s3cret; sleep 600' | PASSWORD=s3cret gpuyard submit - s3cret"
    ).strip()
    assert (machine.out("bob", "qstat"), "alice" in machine.out("bob", "qstat -u '*'")) == ("", True)
    assert "s3cret" in machine.out("alice", f"qstat -j {job}")
    assert "s3cret" not in machine.out("bob", f"qstat -j {job}; qstat -xml -j {job}; gpuyard jobs --json")
    for command in ("qdel", "qhold", "qalter -N mine", "qmod -sj", "gpuyard logs"):
        result = machine.sh("bob", f"{command} {job}")
        assert (result.returncode, "belongs to alice" in result.stdout + result.stderr) == (1, True)
    for path, body in (
        (f"/jobs/{job}/cancel", {}),
        (f"/jobs/{job}/output", None),
        ("/server/stop", {}),
        ("/server/reload", {}),
    ):
        assert list(machine.api("bob", path, body)) == ["error"]
    assert "must be manager" in machine.sh("bob", "qmod -d all.q").stderr
    assert machine.sh("bob", "qdel -u '*'").returncode == 1
    assert machine.api("alice", f"/jobs/{job}")["state"] == "running"
    assert "carol has registered the job" in machine.out("carol", f"qdel {job}")
    assert f"manager carol: cancel job {job} of alice" in machine.log.read_text()


def test_groups_govern_projects_and_queues_and_a_reload_changes_that(machine):
    for option in ("-P vision", "-q vision.q"):
        assert "only for the groups vision" in machine.sh("bob", f"qsub {option} -b y true").stderr
    machine.out("alice", "qsub -sync y -P vision -q vision.q -b y true")
    machine.configure(CONFIG.replace('["vision"]', '["lab"]'))
    machine.out("carol", "gpuyard reload")
    machine.out("bob", "qsub -sync y -P vision -q vision.q -b y true")


def test_a_token_stands_for_the_user_who_made_it(machine):
    remote = "GPUYARD_TOKEN=$(gpuyard token create) GPUYARD_SERVER=127.0.0.1:8750"
    assert machine.out("bob", f"{remote} qrsh id -un") == "bob\n"
    assert machine.api("alice", "/tokens") == {"tokens": []}


def test_with_tls_a_server_listens_on_every_address(machine):
    script = """set -e; export GPUYARD_HOME=~/private GPUYARD_SNAPSHOT=/run/site/box SSL_CERT_FILE=both.pem
    openssl req -x509 -newkey ed25519 -nodes -keyout both.pem -out both.pem -subj /CN=node001 2> /dev/null
    gpuyard serve --listen 0.0.0.0:8751 --tls-cert both.pem 2> log &
    until grep -q listening log; do kill -0 $!; sleep 0.05; done
    GPUYARD_TOKEN=$(gpuyard token create) GPUYARD_SERVER=https://node001:8751 qrsh echo far; kill $!"""
    assert machine.out("carol", script) == "far\n"


def test_the_user_who_has_used_less_goes_first(machine):
    first = submit(machine, "alice", "-l gpu=5 -b y sleep 600")
    own, other = (submit(machine, user, "-l gpu=5 -b y sleep 600") for user in ("alice", "carol"))
    machine.out("alice", f"qdel {first}")
    until(lambda: machine.api("carol", f"/jobs/{other}")["state"] == "running")
    machine.out("carol", f"qdel {own} {other}")


def test_nobody_starts_a_private_server_while_the_service_is_down(machine):
    job = submit(machine, "bob", "-b y 'until [ -e go ]; do sleep 0.05; done; exit 5'")
    machine.server.send_signal(signal.SIGKILL)
    machine.server.wait()
    assert "systemctl start gpuyard" in machine.sh("bob", "touch go; qstat").stderr
    machine.serve()
    assert machine.api("bob", f"/jobs/{job}?wait=60")["exit_status"] == 5


def test_a_container_runs_rootless_as_its_owner_with_only_its_own_gpu(machine):
    for program in ("podman", "crun", "runc", "newuidmap", "busybox"):
        require_program(program)
    machine.out(
        "alice",
        """set -e; mkdir -p ~/.config/containers ~/data root/bin; echo mounted > ~/data/file
        printf '[storage]\\ndriver = "vfs"\\n' > ~/.config/containers/storage.conf
        cp "$(command -v busybox)" root/bin
        for name in sh id ls cat sleep touch; do ln -s busybox root/bin/$name; done
        tar -cC root . | podman --cgroup-manager=cgroupfs import --quiet - localhost/small:1""",
    )
    script = "id -u; ls /dev/nvidia[0-9] /usr/bin/env; cat /data/file; "
    script += "echo $SGE_HGR_gpu $WORD; touch $TMPDIR/x made; exit 3"
    options = (
        "-l docker,docker_images='*small:1*',t4 -xdv ~/data:/data -v WORD=kept -cwd -o seen -e complaints"
    )
    result = machine.sh("alice", f"echo '{script}' | qsub -sync y {options}")
    assert (result.returncode, machine.out("alice", "cat seen; stat -c %U made")) == (
        3,
        "2001\n/dev/nvidia4\nmounted\n0 kept\nalice\n",
    ), machine.out("alice", "cat complaints")
    job = json.loads(
        machine.out("alice", "echo 'touch up; sleep 611' | gpuyard submit --json --image small:1 -")
    )["id"]
    until((machine.jobs_folder("alice") / "up").exists)
    assert machine.out("alice", "gpuyard run --image small:1 id -u") == "2001\n"
    assert machine.api("alice", f"/jobs/{job}")["state"] == "running"
    machine.out("alice", f"qdel {job}")
    assert machine.api("alice", f"/jobs/{job}?wait=60")["state"] == "cancelled"
    # Other tests' machines have an alice too, whose processes can be seen here.
    leftovers = "podman --cgroup-manager=cgroupfs ps --all --quiet; pgrep -u alice -fx 'sleep 611' || :"
    assert machine.out("alice", leftovers) == ""


def test_the_flags_of_qhold_and_qrls_choose_the_kind_of_hold(machine):
    job = submit(machine, "alice", "-a 209901010000 -b y true")
    steps = [
        ("alice", "qhold -h o", "must be manager"),
        ("carol", "qhold -h u", "modified hold"),
        ("carol", "qrls -h s", "has no manager's hold"),
        ("alice", "qrls", "modified hold"),
        ("carol", "qalter -h o", "modified hold"),
        ("alice", "qrls -h u", "a manager has stopped"),
        ("carol", "qrls -h u", "has a manager's hold"),
        ("carol", "qrls -h o", "modified hold"),
    ]
    for user, command, words in steps:
        result = machine.sh(user, f"{command} {job}")
        assert words in result.stdout + result.stderr
        assert (result.returncode == 0) == (words == "modified hold")
    assert machine.api("alice", f"/jobs/{job}")["held"] is False
    machine.out("alice", f"qdel {job}")
