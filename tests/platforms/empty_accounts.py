"""Specs that name nothing but an account, for the stand-ins that start empty."""

import yaml

from tests.platforms.services.openstack import PASSWORD

_GOOGLE = 'project = "example-project"\ncompute_endpoint = "{url}"\n'
_TABLES = {
    "gke": f'{_GOOGLE}location = "us-central1"\nendpoint = "{{url}}"',
    "gce": f'{_GOOGLE}zone = "us-central1-a"',
    "tke": 'region = "ap-guangzhou"\nendpoint = "{url}"',
    "tkgi": 'hostname = "lab.example.com"\nplan = "small"',
    "yaook": 'cloud = "lab"',
}
POOLS = {
    "gke": 'gpu = "T4"\nzones = ["us-central1-a"]',
    "gce": 'gpu = "T4"\nimage = "family/own"',
    "tke": 'gpu = "T4"\ndriver.version = "535.161.07"',
    "tkgi": 'gpu = "T4"',
    "yaook": 'gpu = "T4"\nuse = "passthrough"\nimage = "debian-13"\nmachine = "g1"',
}


def spec_text(platform, service, pools, more=""):
    """`pools` has the keys of each pool by its name. Each has one node."""
    table = _TABLES[platform].format(url=getattr(service, "url", ""))
    tables = "".join(f"[pools.{name}]\nnodes = 1\n{keys}\n" for name, keys in pools.items())
    return f'name = "lab"\nplatform = "{platform}"\n[{platform}]\n{table}\n{tables}{more}'


def write_clouds(folder, service):
    auth = {"auth_url": f"{service.url}/identity/v3", "username": "u", "password": PASSWORD}
    auth |= {"project_id": "project-1", "user_domain_id": "default"}
    path = folder / "own-clouds.yaml"
    path.write_text(yaml.dump({"clouds": {"lab": {"auth": auth, "auth_type": "v3password"}}}))
    return path
