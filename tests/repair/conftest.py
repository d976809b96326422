import json

import pytest

from gpuyard.health.record import FILE_NAME, load, state_folder
from tests.support.repairable import RepairableHost
from tests.support.waiting import until


class Site:
    """A server on a host whose GPUs can be repaired."""

    def __init__(self, yard, host):
        self.yard, self.host = yard, host

    def status(self, index):
        return json.loads(self.yard("gpu", "status", "--json").stdout)["gpus"][index]

    def problem(self, index):
        """What keeps the queue from the GPU."""
        (node,) = self.yard.client.request("GET", "/v1/cluster")["nodes"]
        return next(
            each["problem"] for each in node["gpus"] if each["id"].startswith(self.host.addresses[index])
        )

    def await_problem(self, index, words):
        until(lambda: words in (self.problem(index) or ""))

    def repairs(self):
        return self.yard.client.request("GET", "/v1/repairs")

    def record(self):
        return load(state_folder(None) / FILE_NAME).repairs

    def events(self):
        return [each.reason for each in self.record().events]

    def await_return(self, index, times=1):
        until(lambda: self.events().count("GPURepaired") >= times and not self.problem(index))
        assert not self.host.is_broken(index)


@pytest.fixture
def new_site(new_yard, tmp_path, monkeypatch):
    def make(config='repair = "reset"', **options):
        host = RepairableHost(tmp_path / "host", **options)
        # For all processes, so that a server that a client starts is on that host too.
        for name, value in host.variables.items():
            monkeypatch.setenv(name, value)
        return Site(new_yard(config=f"slots = 8\n{config}"), host)

    return make
