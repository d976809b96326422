"""`plan`, `apply` and `undo` over SSH, on hosts where only the GPU and its packages are made up."""

import gzip
import hashlib
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import threading
import tomllib

import pytest

from tests.hosts.mirror import KERNEL, PASSWORD
from tests.support.waiting import until
from tests.support.yard import GPUYARD

pytestmark = pytest.mark.xdist_group("one lab at a time")

CONFIG = "/etc/containerd/config.toml"
CONTAINERD = """# The site's own config.
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"  # $(touch /pwned) `touch /pwned` it's
[plugins."io.containerd.grpc.v1.cri".containerd]
  snapshotter = "native"
"""
NO_RUNTIME = "[pools.gpu.runtime]\nmanage = false\n"
TOOLKIT_WITH_A_LOST_GPU = """
echo 'touch /run/has-uvm' > nvidia-modprobe
echo '[ -e /run/has-uvm ] && [ "$1" = cdi ] && [ -n "$4" ] && echo "$@" > "${3#--output=}"' > nvidia-ctk
chmod +x nvidia-*
"""


def pinned(branch, more=""):
    return f"[pools.gpu.driver]\nbranch = {branch}\n{NO_RUNTIME}{more}"


def assert_no_password(text):
    assert PASSWORD[:6] not in text


def test_from_a_bare_card_to_a_verified_host_and_back(site, new_host, mirror):
    host = new_host(
        gpus=["2330"] * 2, switches=1, files={CONFIG[1:]: CONTAINERD, "etc/has-nouveau": ""}
    ).wait()
    site.spec('gpu = "H100"\ngpus_per_node = 2\n[pools.gpu.driver]\nbranch = 580', more=mirror.settings())
    before, boot = host.checksums(), host.boot_id()

    planned = site("plan", "--save", "saved")
    assert planned.returncode == 0, planned.stderr + planned.stdout
    for words in ("nouveau from loading [needs a reboot]", "installs: nvidia-open-580", "+enable_cdi = true"):
        assert words in planned.stdout
    assert site("plan", "--snapshots", "saved").stdout == planned.stdout
    assert (host.checksums(), host.sh("ls /var/lib | grep -c gpuyard || :")) == (before, "0\n")
    assert "first broken link is module: nouveau" in site("doctor", "saved/gpu01.tar.gz").stdout
    unasked = site("apply")
    assert (unasked.returncode, "--yes" in unasked.stderr, host.checksums()) == (1, True, before)

    site.must("needs reboot", "apply")
    assert_no_password(planned.stdout + site.last_output)
    assert host.boot_id() == boot
    site.must("changed", "apply", "--reboot")
    assert (host.boot_id() != boot, host.sh("nvidia-smi -q -x | grep -c 'persistence_mode>Enabled'")) == (
        True,
        "2\n",
    )
    held = ["libnvidia-compute", "libnvidia-nscq", "nvidia-fabricmanager", "nvidia-open-580"]
    assert host.sh("apt-mark showhold").split() == held
    assert host.sh("dpkg-query -W -f '${Version}' nvidia-fabricmanager") == "580.95.05-1"
    assert host.sh(f"cat {CONFIG}").startswith(CONTAINERD.split("\n[plugins")[0])
    assert host.sh("ctr plugins ls | grep -c 'cri.*ok'; ls /pwned 2>&1 | grep -c 'No such'") == "1\n1\n"
    assert host.sh("stat -c %a /etc/apt/auth.conf.d/*").split() == ["600", "600"]
    assert (
        host.sh(f"grep -rl '{PASSWORD[:6]}' /etc /var/lib/gpuyard /usr/local | grep -vc auth.conf || :")
        == "0\n"
    )
    (record,) = tomllib.loads((site.folder / "known-good.toml").read_text())["verified"]
    assert (record["gpu"], record["os"], record["driver"], record["module"]) == (
        "H100",
        "debian-12",
        "580.95.05",
        "open",
    )

    after, journal = host.checksums(), host.sh("ls /var/lib/gpuyard/journal")
    site.must("unchanged", "apply", "--reboot")
    assert (host.checksums(), host.sh("ls /var/lib/gpuyard/journal")) == (after, journal)
    examined = json.loads(site("doctor", "--host", "gpu01", "--spec", "cluster.toml", "--json").stdout)
    assert [link for link in examined["links"] if link["state"] not in ("ok", "unused", "unknown")] == []
    assert site("snapshot", "saved/gpu01.tar.gz", "--host", "gpu01", "--spec", "cluster.toml").returncode == 0
    saved = gzip.decompress((site.folder / "saved/gpu01.tar.gz").read_bytes()).decode(errors="replace")
    assert_no_password(saved)
    assert "gpu01" not in saved
    assert "nothing to change" in site("plan", "--snapshots", "saved").stdout

    # At boot, CUDA's device node is made first, and a GPU that fails the listing of all is left out.
    host.sh(f"cd /usr/local/bin; {TOOLKIT_WITH_A_LOST_GPU}")
    host.sh("rm /run/cdi/nvidia.yaml; /usr/local/sbin/gpuyard-gpus; rm /usr/local/bin/nvidia-*")
    assert host.sh("cat /run/cdi/nvidia.yaml").count("--device-id=GPU-") == 2

    host.sh("echo '# mine' >> /etc/apt/preferences.d/gpuyard-nvidia")
    site.must("changed", "undo", "--reboot")
    assert "can't be taken back: the driver stays installed" in site.last_output
    assert "gpuyard-nvidia was changed by someone else" in site.last_output
    host.sh("rm /etc/apt/preferences.d/gpuyard-nvidia")
    assert [line for line in host.checksums().splitlines() if "ld.so.cache" not in line] == [
        line for line in before.splitlines() if "ld.so.cache" not in line
    ]
    assert host.sh("apt-mark showhold; ls /var/lib/gpuyard/journal") == ""


def driver_of(host):
    """The loaded version, then the packages with their holds, the pins, and what keeps the host out of service."""
    return host.sh(
        "cat /sys/module/nvidia/version; dpkg -l '*nvidia*' | grep '^[ih]i'; "
        "cat /etc/apt/preferences.d/*; ls /run/gpuyard"
    )


@pytest.mark.slow
def test_a_changed_pin_goes_to_one_host_which_is_rolled_back_if_verify_fails(site, new_host, mirror):
    hosts = [new_host("gpu01", switches=1), new_host("gpu02")]
    for host in hosts:
        host.wait()
    site.spec(pinned(580), more=mirror.settings())
    site.must("changed", "apply")
    before = [*map(driver_of, hosts)]
    site.spec(pinned(595), more=mirror.settings())
    assert [state for state, _ in site.outcomes("apply").values()] == ["needs reboot", "halted"]
    assert hosts[0].sh("nvidia-smi -L").startswith("GPU 0"), "the libraries were replaced under the module"
    found = site.outcomes("apply", "--reboot")
    assert (found["gpu01"][0], found["gpu02"][0]) == ("failed", "halted")
    assert re.search("(?s)result is wrong.*back on the driver 580.95.05, which passed", found["gpu01"][1])
    assert [*map(driver_of, hosts)] == before


@pytest.mark.slow
def test_a_driver_that_passes_goes_to_the_other_hosts_and_undo_downgrades_it(site, new_host, mirror):
    hosts = [new_host("gpu01"), new_host("gpu02")]
    for host in hosts:
        host.wait()
    site.spec(pinned(580), more=mirror.settings())
    site.must("changed", "apply")
    before = driver_of(hosts[0])
    site.spec(pinned(620), more=mirror.settings())
    site.must("changed", "apply", "--reboot", "--at-once", "1")
    assert [driver_of(host).split()[0] for host in hosts] == ["620.10.01"] * 2
    assert site.last_output.index("gpu01: changed") < site.last_output.index("gpu02: Install")
    site.must("changed", "undo", "--reboot", "--host", "gpu01")
    assert driver_of(hosts[0]) == before


@pytest.mark.slow
def test_hosts_reboot_one_after_another(site, new_host):
    for host in [new_host("gpu01"), new_host("gpu02")]:
        host.wait().sh("mkdir -p /run/gpuyard; echo test > /run/gpuyard/reboot-due")
    site.spec("")
    # With nothing in the journal, the reboot is all that undo has to do.
    site.must("changed", "undo", "--reboot", "--at-once", "1")
    assert re.findall(r"gpu0.: (rebooting|changed)", site.last_output) == ["rebooting", "changed"] * 2


def test_packages_that_cant_be_installed_are_found_before_any_change(site, new_host, mirror):
    host = new_host(files={"etc/has-nouveau": ""}).wait()
    site.spec(pinned(610), more=mirror.settings())
    before = host.checksums()
    state, detail = site.outcomes("apply", "--reboot")["gpu01"]
    assert (state, "'610.*' for 'nvidia-open' was not found" in detail) == ("refused", True), detail
    assert_no_password(site.last_output)
    left = host.sh("ls -d /var/lib/gpuyard /var/tmp/gpuyard* /var/lib/apt/lists/*Packages* 2> /dev/null || :")
    assert (host.checksums(), "127.0.0.1" in left, "gpuyard" in left) == (before, False, False)


@pytest.mark.slow
def test_an_apply_that_is_killed_goes_on_and_other_hosts_failures_stay_their_own(site, new_host, mirror):
    host = new_host().wait()
    site.spec(pinned(580), more=mirror.settings())

    def kill_while_it_fetches(package):
        """Returns what lets the download go on."""
        is_fetching, may_answer = threading.Event(), threading.Event()
        mirror.server.before_answering = lambda path: (
            package in path and (is_fetching.set(), may_answer.wait())
        )
        process, _ = site.start("apply", "--yes")
        assert is_fetching.wait(120)
        process.send_signal(signal.SIGKILL)
        process.wait()
        return may_answer.set

    kill_while_it_fetches("dkms")()
    until(lambda: host.sh("ls $(grep -l headers /var/lib/gpuyard/journal/*/key | sed s/key/done/) || :"))
    answer = kill_while_it_fetches("libnvidia-compute")
    host.reboot()
    answer()
    assert "did not finish" in site("doctor", "--host", "gpu01", "--spec", "cluster.toml").stdout

    with (site.folder / "ssh_config").open("a") as config:
        port = host.sh("sed -n 's/^Port //p' /etc/ssh/sshd_config").strip()
        for name, known in (("unknown", "empty"), ("impostor", "other")):
            config.write(f"Host {name}\n HostName 127.0.0.1\n Port {port}\n StrictHostKeyChecking no\n")
            config.write(f" UserKnownHostsFile {site.folder}/{known}\n")
        config.write("Host down\n HostName 127.0.0.1\n Port 1\n")
    (site.folder / "empty").touch()
    (site.folder / "other").write_text(f"[127.0.0.1]:{port} {(site.folder / 'key.pub').read_text()}")
    site.spec(pinned(580), ["unknown", "impostor", "down", "gpu01"], mirror.settings())
    found = site.outcomes("apply")
    assert found.pop("gpu01") == ("changed", None)
    assert "Add NVIDIA's repository" not in site.last_output
    assert [detail.split(";")[0][:30] for _, detail in found.values()] == [
        "its host key is not in known_h",
        "its host key differs from the ",
        "can't reach it: connect to hos",
    ]
    assert (site.folder / "empty").read_text() == ""


@pytest.mark.slow
def test_infiniband_cards_are_surveyed_and_containerd_may_then_lock_memory(site, new_host):
    modules = "".join(f"kernel/{name}.ko\n" for name in ("mlx5_ib", "ib_uverbs", "ib_umad", "rdma_ucm"))
    files = {
        f"usr/lib/modules/{KERNEL}/modules.builtin": modules,
        "etc/systemd/system/containerd.service.d/a.conf": "[Service]\nLimitMEMLOCK=65536\n",
    }
    host = new_host(gpus=[], files=files).wait()
    host.machine.pci("0000:26:00.0", "8086:56c0", "0380", driver="i915")
    host.machine.pci("0000:05:00.0", "15b3:1021", "0207", driver="mlx5_core")
    host.machine.rdma_port("0000:05:00.0", "mlx5_0", "2: INIT")
    site.spec(NO_RUNTIME)
    before = host.checksums()

    def findings():
        links = json.loads(site("doctor", "--host", "gpu01", "--spec", "cluster.toml", "--json").stdout)[
            "links"
        ]
        return json.dumps(next(link for link in links if link["name"] == "network"))

    assert re.search("no subnet manager has taken up mlx5_0/1.*lock only 65536 bytes", findings())
    site.must("changed", "apply")
    # A test host can't pass the limit of the machine that it runs on.
    assert (host.sh("systemctl show -P LimitMEMLOCK containerd"), "65536" in findings()) == (
        "infinity\n",
        False,
    )
    site.must("changed", "undo")
    assert host.checksums() == before


@pytest.mark.slow
def test_a_config_that_breaks_containerd_is_rolled_back(site, new_host, mirror):
    # The edit gives nvidia this spec file too, and the unit spoils it then: containerd starts, its CRI does not.
    runc = '[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"\n'
    files = {
        CONFIG[1:]: f'{CONTAINERD}{runc}base_runtime_spec = "/run/base.json"\n',
        "etc/systemd/system/containerd.service.d/spec.conf": "[Service]\nExecStartPre=/usr/local/bin/spec\n",
        "usr/local/bin/spec": f"#!/bin/sh\nif grep -q nvidia {CONFIG}; then echo x; "
        "else ctr oci spec; fi > /run/base.json\n",
    }
    host = new_host(files=files).wait()
    before = host.sh(f"chmod 640 {CONFIG}; cat {CONFIG}; stat -c %a {CONFIG}")
    site.spec("[pools.gpu.driver]\nbranch = 580", more=mirror.settings())
    state, detail = site.outcomes("apply")["gpu01"]
    assert (state, "CRI plugin fails" in detail, "rolled back" in detail) == ("failed", True, True), detail
    assert host.sh(f"cat {CONFIG}; stat -c %a {CONFIG}") == before
    assert host.sh("ctr plugins ls | grep -c 'cri.*ok'") == "1\n"


@pytest.mark.slow
def test_mig_changes_only_the_gpus_that_must_and_comes_back_after_a_reboot(site, new_host, mirror):
    host = new_host(gpus=["2330"] * 2).wait()

    def devices():
        return [" ".join(line.split()[:2]) for line in host.sh("nvidia-smi -L").splitlines()]

    site.spec(
        pinned(580, '[pools.gpu.mig]\ngpus = [0]\nprofiles = ["4g.40gb", "1c.3g.40gb", "2c.3g.40gb"]'),
        more=mirror.settings(),
    )
    site.must("changed", "apply")
    first = ["GPU 0:", "MIG 4g.40gb", "MIG 2c.3g.40gb", "MIG 1c.3g.40gb", "GPU 1:"]
    assert devices() == first

    (site.folder / "mig.yaml").write_text(
        "version: v1\nmig-configs:\n  mixed:\n"
        "  - {devices: [0], mig-enabled: true, mig-devices: {4g.40gb: 1, 1c.3g.40gb: 1, 2c.3g.40gb: 1}}\n"
        "  - {devices: [1], mig-enabled: true, mig-devices: {7g.80gb: 1}}\n"
    )
    site.spec(pinned(580, '[pools.gpu.mig]\nconfig = "mig.yaml"\nname = "mixed"'), more=mirror.settings())
    host.sh(
        "cp /bin/sleep /bin/trainer; systemd-run -q -u work -p Type=exec -p "
        "StandardInput=file:/dev/nvidia1 trainer 1d"
    )
    assert "0000:18:00.0 is in use by trainer (pid" in site("plan").stdout
    state, detail = site.outcomes("apply", "--wait", "0")["gpu01"]
    assert (state, "gave up waiting for trainer (pid" in detail) == ("failed", True)
    assert "in use by trainer" in site.outcomes("apply", "--force")["gpu01"][1]
    host.sh("systemctl stop work; : > /var/log/nvidia-smi.calls; touch /etc/reset-is-blocked")
    site.must("needs reboot", "apply")
    assert "0000:17:00.0" not in host.sh("cat /var/log/nvidia-smi.calls")
    site.must("changed", "apply", "--reboot")
    host.sh("rm /etc/reset-is-blocked /var/lib/mig-at-next-boot.json")
    host.reboot()
    assert devices() == [*first, "MIG 7g.80gb"]
    site.must("unchanged", "apply")
    site.must("changed", "undo")
    assert devices() == first


@pytest.mark.slow
def test_a_custom_driver_is_run_only_if_its_checksum_is_right(site, new_host, mirror):
    host = new_host().wait()
    package = mirror.folder / "cuda/debian12/x86_64/libnvidia-compute_580.95.05-1_all.deb"
    url = f"{mirror.url}/{package.relative_to(mirror.folder)}?x=$(touch${{IFS}}/pwned);`id`&token=t0ken"

    def apply(sha256):
        site.spec(f'[pools.gpu.driver]\nurl = "{url}"\nsha256 = "{sha256}"\n{NO_RUNTIME}')
        return site.outcomes("apply")["gpu01"]

    state, detail = apply("0" * 64)
    assert (state, "it was not run" in detail) == ("failed", True)
    assert host.attempt("dpkg -s libnvidia-compute").returncode == 1
    sha256 = hashlib.sha256(package.read_bytes()).hexdigest()
    assert apply(sha256) == ("changed", None)
    seen = site.last_output + host.sh("cat /var/lib/gpuyard/journal/*/step.json /var/lib/gpuyard/*.log")
    assert_no_password(seen)
    assert ("t0ken" in seen, host.attempt("ls /pwned").returncode) == (False, 2)
    assert apply(sha256) == ("unchanged", None)


@pytest.mark.slow
def test_on_the_host_itself_running_jobs_are_waited_for_and_new_ones_held(site, new_host, mirror):
    host = new_host().wait()

    def write_spec(pool):
        text = f'name = "here"\n{mirror.settings()}[pools.gpu]\nhosts = "localhost"\n{pool}'
        host.sh(f"printf %s {shlex.quote(text)} > /cluster.toml")

    def jobs():
        listing = json.loads(host.sh(f"{GPUYARD} jobs --all --json"))["jobs"]
        return [(job["state"], job["reason"] and job["reason"][:15]) for job in listing]

    write_spec(pinned(580))
    apply = f"{GPUYARD} apply /cluster.toml --yes"
    assert "1 changed" in host.sh(apply)
    detached = "systemd-run -q -E HOME=/root"
    host.sh(f"{detached} -u server {GPUYARD} serve")
    until(lambda: "serving" in host.sh("journalctl -u server"))
    host.sh(f"{detached} {GPUYARD} run --gpus 0 -- sh -c 'until [ -e /go ]; do sleep 0.1; done'")
    until(lambda: jobs() == [("running", None)])
    write_spec(pinned(580, '[pools.gpu.mig]\nprofiles = "7g.80gb"'))
    assert "gave up waiting for 1 running batch job" in host.attempt(f"{apply} --wait 0").stdout
    host.sh(f"{detached} -u apply {apply}")
    until(lambda: "waiting for 1 running batch job" in host.sh("journalctl -u apply"))
    host.sh(f"{detached} {GPUYARD} run --gpus 0 -- sh -c 'nvidia-smi -L | grep -q MIG'")
    until(lambda: jobs()[1:] == [("pending", "`gpuyard apply`")])
    assert "MIG" not in host.sh("nvidia-smi -L; touch /go")
    until(lambda: jobs() == [("succeeded", None)] * 2)


@pytest.mark.slow
def test_amd_partitions_cdi_and_the_agents_service(site, new_host):
    agent = '#!/bin/sh\nprintf "%s\\n" "$@" > /run/arguments\nexec sleep infinity\n'
    host = new_host(gpus=[], files={"opt/my tools/gpuyard": agent}).wait()
    host.machine.amd("0000:26:00.0", "74a1", 192, partitions=2)
    host.sh("mkdir /dev/dri; cd /dev/dri; touch ../kfd card1 renderD128 card2 renderD129")
    kubeconfig = '/etc/it\'s "100%" $HOME;`id`'
    settings = f'agent = {{ command = "/opt/my tools/gpuyard", kubeconfig = {json.dumps(kubeconfig)} }}'
    site.spec(f'partitions.compute = "CPX"\n{settings}')
    assert "put the agent's kubeconfig there" in site.outcomes("apply")["gpu01"][1]
    host.sh(f"touch {shlex.quote(kubeconfig)}")
    site.must("changed", "apply")
    until(
        lambda: (
            host.attempt("cat /run/arguments").stdout.splitlines()
            == ["agent", "--node", "gpu01", "--kubeconfig", kubeconfig]
        )
    )
    mode = "cat /sys/bus/pci/devices/0000:26:00.0/current_compute_partition"
    assert host.sh(mode) == "CPX\n"
    spec = json.loads(host.sh("cat /run/cdi/gpuyard-amd.json"))
    nodes = {
        each["name"]: [node["path"][9:] for node in each["containerEdits"]["deviceNodes"]]
        for each in spec["devices"]
    }
    assert nodes == {"0": ["card1", "renderD128"], "all": ["card1", "renderD128", "card2", "renderD129"]}
    assert (spec["kind"], spec["containerEdits"]) == ("amd.com/gpu", {"deviceNodes": [{"path": "/dev/kfd"}]})
    site.must("changed", "undo")
    assert host.sh(f"{mode}; ls /run/cdi; systemctl is-active gpuyard-agent || :").split() == [
        "DPX",
        "inactive",
    ]


def test_on_a_terminal_sudos_password_and_consent_are_asked_for(site, new_host):
    host = new_host().wait()
    host.sh("echo 'admin:pa$$ word' | chpasswd; echo 'admin ALL=(ALL) ALL' > /etc/sudoers.d/admin")
    site.spec("")
    assert "wants a password" in site("plan").stdout
    terminal, their_end = pty.openpty()
    log = site.folder / "terminal.log"
    with log.open("w") as output:
        options = {"stdin": their_end, "stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen([GPUYARD, "apply"], cwd=site.folder, **options)
    for prompt, answer in (("sudo password", b"pa$$ word\n"), ("Change 1 host?", b"n\n")):
        until(lambda prompt=prompt: prompt in log.read_text())
        os.write(terminal, answer)
    assert (process.wait(), "Install NVIDIA" in log.read_text(), "pa$$" in log.read_text()) == (
        1,
        True,
        False,
    )
    assert not (host.folder / "upper/var/lib/gpuyard").exists()
