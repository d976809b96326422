"""The queue and three agents over GPUs that break and can be repaired."""

from contextlib import closing

import pytest

from tests.soak.sites import Cluster
from tests.soak.soak import Soak
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("one lab at a time")


@pytest.fixture
def site(lab, tmp_path_factory):
    # A socket's path leads through this folder, and must be short.
    with closing(Cluster(tmp_path_factory.mktemp("soak"), lab)) as made:
        yield made


@pytest.mark.slow
def test_a_short_soak_with_every_kind_of_fault(site):
    outcome = Soak(site, seed=1).run(len(site.weights))
    assert outcome.problems == []
    assert outcome.faults.keys() == site.weights.keys()
    assert outcome.resets
    assert outcome.endings["hardware"] + outcome.endings["crashed"]


@pytest.mark.slow
def test_a_check_finds_bad_cards_before_a_multi_host_job_does(site, lab):
    queue, hosts = site.yard, site.hosts[:2]
    until(site.parts["server"][0].is_up)
    queue.reconfigure(queue.home.config.read_text() + "[kubernetes.gangs]\ncheck_gpus = true\n")
    until(lambda: sum(gpu["free"] for node in queue.nodes().values() for gpu in node["gpus"]) == 18)
    for host in hosts:
        # Nothing is logged, and the reset waits for the test.
        for file in (host.state(3, "flip"), host.state(3, "cured-by-reset"), host.switch("slow")):
            file.touch()
    job = {"command": ["sh", "-c", "echo $HOSTNAME >> ran"], "cwd": str(site.shared), "gpus": 6, "nodes": 2}
    job = queue.client.submit(job | {"excluded_hosts": ["n3"], "every_host": True})["id"]
    for host in hosts:
        words = f"{host.addresses[3]}: it failed the check before a job"
        until(lambda host=host, words=words: words in lab.condition(host.name, "GPUsHealthy")["message"])
        assert not (site.shared / "ran").exists()
        until(lambda host=host: host.calls("--gpu-reset"))
        host.switch("slow").unlink()
    assert queue.client.wait(job, 120)["state"] == "succeeded"
    assert sorted((site.shared / "ran").read_text().split()) == ["n1", "n2"]
    assert len(queue.records(job)) == 1
    assert [host.calls("--gpu-reset") for host in hosts] == [["nvidia-smi --gpu-reset -i GPU-stand-in-3"]] * 2
    assert all(": passed" in agent.log.read_text() for agent in site.parts["agent"][:2])
