"""Getting machines at all: quota, other zones, spot, reservations, flex-start and unlisted types."""

import json

import pytest

from tests.platforms import specs

ZONES = ["us-central1-a", "us-central1-b", "us-central1-c"]


def test_googles_quota_is_checked_for_all_pools_together(cli, google):
    google.quotas = {
        "NVIDIA_T4_GPUS": (1, 4),
        "PREEMPTIBLE_NVIDIA_T4_GPUS": (0, 0),
        "GPUS_ALL_REGIONS": (0, 3),
    }
    spot = {"gpu": "T4", "gpus_per_node": 2, "nodes": 1, "spot": True, "zones": ZONES[:1]}
    specs.use(cli, "gke", google, {"pools.b": spot})
    text = cli.fails(
        "apply", "--yes", saying="NVIDIA_T4_GPUS in us-central1: the plan needs 4 more, and 3"
    ).text
    assert ("GPUS_ALL_REGIONS" in text, google.pools) == (True, {})
    google.quotas |= {"PREEMPTIBLE_NVIDIA_T4_GPUS": (0, 2), "GPUS_ALL_REGIONS": (0, -1)}
    cli.succeeds("apply", "--yes")
    cli.set({"pools.a.nodes": 6})
    cli.fails("plan", saying="the plan needs 4 more")
    google.forbidden = {"region"}
    assert "the quota was not checked: Google answered 403" in cli.succeeds("plan").stdout


def test_tencents_and_novas_quota(cli, tke, cloud):
    tke.quota, cloud.quota = {"ap-guangzhou-6": 1, "ap-guangzhou-7": 0}, {"maxTotalCores": 6}
    specs.use(cli, "tke", tke)
    cli.fails("apply", "--yes", saying="the plan needs 2 more, and 1 are left")
    specs.use(cli, "yaook", cloud)
    cli.fails("apply", "--yes", saying="cores: the plan needs 8 more, and 6 are left")
    assert (tke.pools, cloud.servers) == ({}, {})


def test_an_instance_goes_to_another_zone_and_hosts_toml_says_which(cli, google):
    google.out_of_stock, google.machine_types[ZONES[1], "n1-standard-8"] = {ZONES[0]}, None
    specs.applied(cli, "gce", google, {"pools.a.zones": ZONES})
    assert set(google.instances) == {(ZONES[2], "lab-a-1"), (ZONES[2], "lab-a-2")}
    assert (cli.rendered()["hosts.toml"].count(ZONES[2]), cli.changes()) == (2, [])


@pytest.mark.slow
def test_other_zones_on_tke_and_openstack(cli, tke, cloud):
    tke.sold_out, cloud.full_zones = {"ap-guangzhou-6"}, {"az1"}
    specs.applied(cli, "tke", tke, {"pools.a.tke.mode": "instances"})
    assert ([each["zone"] for each in tke.machines.values() if "zone" in each], cli.changes()) == (
        ["ap-guangzhou-7"] * 2,
        [],
    )
    specs.applied(cli, "yaook", cloud, {"pools.a.zones": ["az1", "az2"]})
    assert ([each["availability_zone"] for each in cloud.servers.values()], cli.changes()) == (
        ["az2"] * 2,
        [],
    )


def test_a_tke_pool_whose_nodes_never_come_says_why(cli, tke, clock):
    tke.sold_out, start = {"subnet-6", "subnet-7"}, clock()
    specs.use(cli, "tke", tke, {"pools.a.spot": True})
    assert "could not make its machines: The instance type is sold out" in cli.outcomes()["a"]
    assert ("sold out" in cli.changes()[0]["details"][0], clock() - start < 60) == (True, True)
    assert tke.pools["np-1"]["launch"]["InstanceChargeType"] == "SPOTPAID"


def test_a_spot_instance_is_started_again_and_one_that_a_person_stopped_is_not(cli, google):
    specs.applied(cli, "gce", google, {"pools.b": {"gpu": "T4", "nodes": 1, "spot": True, "image": "own"}})
    for each in google.instances.values():
        each["status"] = "TERMINATED"
    google.out_of_stock = {ZONES[0]}
    assert "no stock; apply again later" in cli.outcomes()["lab-b-1"]
    google.out_of_stock = set()
    assert (cli.outcomes(), cli.changes(), google.calls["insert"]) == ({"lab-b-1": "done"}, [], 3)


@pytest.mark.slow
def test_reservations_and_flex_start(cli, google):
    pool = {"pools.a.gpu": "H200", "pools.a.gpus_per_node": 8, "pools.a.reservation": "block"}
    specs.use(
        cli,
        "gce",
        google,
        pool | {"pools.b": {"gpu": "L4", "nodes": 1, "image": "own", "flex_start_hours": 2}},
    )
    cli.fails("plan", saying="there is no reservation block in us-central1-a")
    google.reservations[ZONES[0], "block"] = (1, 2)
    cli.fails("plan", saying="has 1 machine free, and the plan needs 2")
    google.reservations[ZONES[0], "block"] = (0, 2)
    cli.succeeds("apply", "--yes")
    reserved, _, flex = google.instances.values()
    assert (reserved["scheduling"]["provisioningModel"], reserved["reservationAffinity"]["values"]) == (
        "RESERVATION_BOUND",
        ["block"],
    )
    assert (flex["scheduling"]["provisioningModel"], flex["scheduling"]["maxRunDuration"]) == (
        "FLEX_START",
        {"seconds": "7200"},
    )
    resources = json.loads(cli.rendered()["main.tf.json"])["resource"]["google_compute_instance"]
    assert resources["lab-a-1"]["reservation_affinity"]["specific_reservation"]["values"] == ["block"]
    assert cli.changes() == []
    flexible = {"gpu": "L4", "nodes": 0, "max_nodes": 2, "flex_start_hours": 2, "zones": ZONES[:1]}
    specs.applied(cli, "gke", google, pool | {"pools.b": flexible})
    assert (
        google.pools["a"]["config"]["reservationAffinity"]["consumeReservationType"] == "SPECIFIC_RESERVATION"
    )
    assert (
        google.pools["b"]["config"]["flexStart"],
        google.pools["b"]["autoscaling"]["locationPolicy"],
        cli.changes(),
    ) == (True, "ANY", [])


def test_a_machine_type_that_the_catalog_lacks_is_checked_with_google(cli, google):
    google.machine_types = {
        "a4x-highgpu-4g": (4, "nvidia-gb200"),
        "g2-custom-24-98304": (2, "nvidia-l4"),
        "g2-standard-7": None,
    }
    custom = {"gpu": "L4", "machine": "g2-standard-7", "nodes": 1, "zones": ZONES[:1]}
    specs.use(
        cli, "gke", google, {"pools.a.gpu": "GB200", "pools.a.machine": "a4x-highgpu-4g", "pools.b": custom}
    )
    cli.fails("plan", saying="Google has no g2-standard-7 in us-central1-a")
    cli.set({"pools.b.machine": "g2-custom-24-98304"})
    cli.fails("plan", saying="g2-custom-24-98304 has 2 x nvidia-l4")
    cli.set({"pools.b.gpus_per_node": 2})
    cli.succeeds("apply", "--yes")
    cards = [each["config"]["accelerators"][0] for each in google.pools.values()]
    assert [(each["acceleratorCount"], each["acceleratorType"]) for each in cards] == [
        ("4", "nvidia-gb200"),
        ("2", "nvidia-l4"),
    ]


@pytest.mark.parametrize(("nodes", "zones"), [(6, "bc"), (3, "b")])
def test_a_gke_pools_first_nodes_come_from_the_zones_that_have_them(cli, google, nodes, zones):
    google.out_of_stock = {"us-central1-a"}
    specs.applied(
        cli,
        "gke",
        google,
        {"pools.a.nodes": nodes, "pools.a.zones": [f"us-central1-{each}" for each in "abc"]},
    )
    assert google.sizes == {"a": {f"us-central1-{each}": nodes // len(zones) for each in zones}}
    said = cli.succeeds("plan", "--exit-code").stdout
    assert "a is only in us-central1-b" in said
    cli.set({"pools.a.zones": ["us-central1-b", "us-central1-f", "us-central1-c"]})
    assert cli.differences()["zones"][1] == ["us-central1-b", "us-central1-c", "us-central1-f"]


def test_a_gke_pool_that_found_no_zone_is_made_again(cli, google):
    google.out_of_stock = {"us-central1-a", "us-central1-b"}
    specs.use(cli, "gke", google, {"pools.a.zones": sorted(google.out_of_stock)})
    assert "choose other zones" in cli.outcomes()["a"]
    google.out_of_stock = {"us-central1-b"}
    assert (cli.outcomes("--reinstall"), google.sizes) == ({"a": "done"}, {"a": {"us-central1-a": 2}})
