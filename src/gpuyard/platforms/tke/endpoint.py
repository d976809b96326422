"""The endpoint of a TKE cluster's API, without which it has no kubeconfig that leads anywhere."""

import json
from collections.abc import Callable
from functools import partial

from gpuyard.common.json_types import Json
from gpuyard.platforms.errors import ServiceError
from gpuyard.platforms.infrastructure import Resource
from gpuyard.platforms.interface import Change
from gpuyard.platforms.tke.service import Service

_BILLING = {"InternetChargeType": "TRAFFIC_POSTPAID_BY_HOUR", "InternetMaxBandwidthOut": 100}
_CLOSED = ("NotFound", "Deleted")


class Endpoint:
    def __init__(self, service: Service, cluster_id: Callable[[], str | None]) -> None:
        self._service, self._cluster_id = service, cluster_id

    def _read(self, is_public: bool = True) -> Json:
        if not (cluster := self._cluster_id()):
            return {"Status": "NotFound"}
        return self._service.call("DescribeClusterEndpointStatus", ClusterId=cluster, IsExtranet=is_public)

    def resource(self, name: str, security_group: Callable[[], str | None]) -> Resource:
        """Describe the public endpoint. TKE opens one only on a cluster that has nodes."""
        create = partial(self._open, name, security_group)
        return Resource(
            "API endpoint",
            name,
            lambda: None if (status := self._read()["Status"]) in _CLOSED else status,
            create,
            lambda _: self._close(name),
            update=lambda status: (
                None if status == "Created" else Change(name, "Open the API endpoint", create)
            ),
            needs_machines=True,
        )

    def _open(self, name: str, security_group: Callable[[], str | None]) -> None:
        request = {
            "ClusterId": self._cluster_id(),
            "IsExtranet": True,
            "SecurityGroup": security_group(),
            "ExtensiveParameters": json.dumps({"InternetAccessible": _BILLING}),
        }

        def open_if_closed() -> None:
            if self._read()["Status"] in (*_CLOSED, "CreateFailed"):
                self._service.send("CreateClusterEndpoint", request)

        def progress() -> str | None:
            if (live := self._read())["Status"] == "CreateFailed":
                raise ServiceError(
                    f"TKE could not open the endpoint: {live.get('ErrorMsg')}; fix that, and try again"
                )
            return None if live["Status"] == "Created" else "opening its API endpoint"

        self._service.retries.call(open_if_closed)
        self._service.retries.wait(name, progress)

    def _close(self, name: str) -> None:
        def close_if_open() -> None:
            if self._read()["Status"] == "Created":
                self._service.send(
                    "DeleteClusterEndpoint", {"ClusterId": self._cluster_id(), "IsExtranet": True}
                )

        def progress() -> str | None:
            # One that is still being opened can be closed only afterwards.
            self._service.retries.call(close_if_open)
            return (
                None if self._read()["Status"] in (*_CLOSED, "CreateFailed") else "closing its API endpoint"
            )

        self._service.retries.wait(name, progress)

    def is_public(self) -> bool | None:
        """Say which endpoint is open, if any. The public one can be reached from more places."""
        return next((each for each in (True, False) if self._read(each)["Status"] == "Created"), None)

    def kubeconfig(self) -> str | None:
        if (is_public := self.is_public()) is None:
            return None
        answer = self._service.call(
            "DescribeClusterKubeconfig", ClusterId=self._cluster_id(), IsExtranet=is_public
        )
        return str(answer["Kubeconfig"])
