import tomllib

import pytest

from gpuyard.cli.up_spec import completed_spec
from gpuyard.spec.load import check_file, check_text
from tests.support.yard import gpuyard

POOLS = '[pools.a]\nhosts = "admin@gpu[1-4]"\ngpu = "H100"\n'


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('control_plane = "gpu[1-2]"', "1, 3 or 5"),
        ('control_plane = "gpu[1-3]"', "virtual_ip: is missing"),
        ('control_plane = ["gpu1", "admin@gpu1", "gpu2"]', "twice"),
        ('control_plane = "gpu7"', "is in no pool"),
        ('control_plane = "gpu1"\npod_subnet = "10.1.0.0/23"', "room for 2 of the 4 hosts"),
        ('virtual_ip = "10.0.0.1/24"', "with no prefix"),
        ('virtual_ip = "10.0.0.1"\nload_balancer = "a"', "can't go with"),
        ('load_balancer = "https://a"', "name[:port]"),
        ('pod_subnet = "10.96.0.0/12"', "overlaps pod_subnet"),
        ('pod_subnet = "10.244.0.1/16"', "an IPv4 network"),
        ("version = 1.34", "a whole release"),
        ('version = "1.29.0"', "1.33 or later"),
        ('names = "a b"', "a DNS name"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, words):
    (problem,) = check_text(f'name = "x"\n[kubernetes]\n{settings}\n{POOLS}', tmp_path).problems
    assert words in str(problem)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "layout",
    [
        POOLS,
        f"[kubernetes]  # mine\n{POOLS}",
        f"{POOLS}[kubernetes.kubelet]\nmaxPods = 9\n",
        f"[kubernetes.kubelet]\nmaxPods = 9\n{POOLS}[kubernetes.containerd]\na = 1\n",
        f'kubernetes.version = "1.34.3"\n{POOLS}',
        f'kubernetes = {{ version = "1.34.3" }}\n{POOLS}',
    ],
)
def test_up_adds_a_control_plane_to_any_layout_and_only_once_agreed(tmp_path, layout, newline):
    path, text = tmp_path / "cluster.toml", f'# Ours\nname = "x"\n{layout}'.replace("\n", newline)
    path.write_bytes(text.encode())
    spec, save = completed_spec(path, check_file(path).spec, tmp_path / "bundle.tar")
    assert path.read_bytes() == text.encode()
    save()
    expected = tomllib.loads(text)
    expected.setdefault("kubernetes", {}).update(
        control_plane=["admin@gpu1"], bundle=f"{tmp_path}/bundle.tar"
    )
    saved = path.read_bytes().decode()
    assert tomllib.loads(saved) == expected
    assert saved.startswith(f"# Ours{newline}")
    assert check_file(path).spec == spec


def test_a_host_without_gpus_is_preferred_and_a_named_cluster_gets_no_control_plane(tmp_path):
    path = tmp_path / "cluster.toml"
    for more, leaders in (('[pools.b]\nhosts = "head"', ["head"]), ('[kubernetes]\nkubeconfig = "k"', [])):
        path.write_text(f'name = "x"\n{POOLS}{more}')
        assert completed_spec(path, check_file(path).spec, None)[0].kubernetes.control_plane == leaders


def test_up_says_what_to_do_without_hosts_or_with_hosts_that_the_spec_lacks(tmp_path):
    assert "name the hosts" in gpuyard("up", cwd=tmp_path).stderr
    (tmp_path / "cluster.toml").write_text(f'name = "x"\n{POOLS}')
    result = gpuyard("up", "gpu[4-5]", cwd=tmp_path)
    assert (result.returncode, "lacks gpu5;" in result.stderr) == (1, True)
