"""`gpuyard bundle`, in this process, where the pins are those of the stand-in's files."""

import pytest
import tomlkit

from gpuyard.bundle.stored import open_bundle
from gpuyard.cli.bundle import bundle
from gpuyard.common.errors import GpuyardError
from tests.bundle.images import read_image
from tests.support.surveys import SurveyedHost

TRAINING = "docker.io/team/training:latest"


@pytest.fixture
def run(upstream, tmp_path):
    for name, machine in (("gpu01", "x86_64"), ("gpu02", "aarch64")):
        (host := SurveyedHost(tmp_path / "saved" / name)).card()
        host.write("facts/machine", machine)
    upstream.publish_image("team/training", "latest")

    def make(hosts, out="bundle.tar"):
        spec = {"name": "x", "mirrors": upstream.mirrors, "queue": {"image": "team/training"}}
        (tmp_path / "cluster.toml").write_text(tomlkit.dumps({**spec, "pools": {"a": {"hosts": hosts}}}))
        bundle(tmp_path / out, tmp_path / "cluster.toml", tmp_path / "saved", with_packages=False)
        return open_bundle(tmp_path / out)

    return make


def test_it_has_each_hosts_architecture_and_todays_image_of_the_jobs(upstream, run):
    made = run("gpu[01-02]")
    assert (made.architectures, made.contents.extra_images) == (("aarch64", "x86_64"), (TRAINING,))
    assert read_image(made.image(TRAINING, "aarch64"))[2] == {"about": b"team/training:latest for arm64"}

    upstream.publish_image("team/training", "2")
    upstream.files["/v2/team/training/manifests/latest"] = upstream.files["/v2/team/training/manifests/2"]
    assert read_image(run("gpu01").image(TRAINING, "x86_64"))[2] == {"about": b"team/training:2 for amd64"}


@pytest.mark.parametrize(
    ("hosts", "out", "words"),
    [
        ("gpu01", "cluster.toml", "exists, and is not a bundle's file"),
        ("gpu01", "saved", "exists, and is not a bundle's file"),
        ("gpu01", "missing/bundle.tar", "can't write in"),
        ("gpu[01-03]", "bundle.tar", "gpu03: there is no snapshot"),
    ],
)
def test_a_mistake_is_refused_before_any_download(upstream, run, tmp_path, hosts, out, words):
    with pytest.raises(GpuyardError, match=words):
        run(hosts, out)
    assert (upstream.requests, sorted(each.name for each in tmp_path.iterdir())) == (
        [],
        ["cluster.toml", "saved"],
    )
