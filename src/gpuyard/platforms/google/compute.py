"""Compute Engine's API, which GKE's pools need too."""

import json
import re
import uuid
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from gpuyard.common.json_types import Json
from gpuyard.platforms.errors import AbsentError, NoCapacityError, ServiceError
from gpuyard.platforms.google.service import Service, as_json, sdk

NO_CAPACITY = re.compile("RESOURCE_POOL_EXHAUSTED|STOCKOUT")


class Compute:
    """A call names the SDK's client and method, such as `Instances.get`, and the request's fields."""

    def __init__(self, service: Service, project: str, endpoint: str | None) -> None:
        self._service, self.project = service, project
        self._client = cache(
            lambda kind: service.client(getattr(sdk("cloud.compute_v1"), f"{kind}Client"), endpoint)
        )

    def _method(self, name: str) -> Any:
        kind, method = name.split(".")
        return getattr(self._client(kind), method)

    @staticmethod
    def message(kind: str, fields: Json) -> Any:
        return getattr(sdk("cloud.compute_v1"), kind).from_json(json.dumps(fields))

    def find(self, kind: str, **fields: object) -> Json | None:
        return self.read(f"{kind}.get", **fields)

    def items(self, name: str, **fields: object) -> list[Json]:
        def read(**arguments: Any) -> list[Json]:
            return list(map(as_json, self._method(name)(**arguments)))

        try:
            return self._service.call(read, {"project": self.project, **fields})
        except AbsentError:
            return []

    def read(self, name: str, **fields: object) -> Json | None:
        return self._service.find(self._method(name), {"project": self.project, **fields})

    def everywhere(self, kind: str) -> list[Json]:
        """List the things of a kind, such as `Instances`, in all zones or regions."""

        def read(**arguments: Any) -> list[Json]:
            scopes = self._method(f"{kind}.aggregated_list")(**arguments)
            return [as_json(each) for _, scope in scopes for each in getattr(scope, kind.lower())]

        return self._service.call(read, {"project": self.project})

    def instances(self) -> list[Json]:
        """List all of the project's instances. Imported ones have no label to filter by."""
        return self.everywhere("Instances")

    def begin(self, subject: str, name: str, zone: str = "", **fields: object) -> Callable[[], None]:
        """Start an operation, and return a function that waits for it. A retry gets the same operation."""
        scope = {"zone": zone} if zone else {key: fields[key] for key in fields.keys() & {"region"}}
        request = {"project": self.project, **scope, "request_id": str(uuid.uuid4()), **fields}
        # The SDK's own way of waiting for an operation ignores the endpoint.
        operation = self._service.call(self._method(f"{name}_unary"), request).name
        return partial(self._service.retries.wait, subject, partial(self._progress, scope, operation))

    def begin_deleting(
        self, subject: str, name: str, zone: str = "", **fields: object
    ) -> Callable[[], object]:
        try:
            return self.begin(subject, name, zone, **fields)
        except AbsentError:
            return lambda: None

    def _progress(self, scope: Mapping[str, object], operation: str) -> str | None:
        kind = f"{next(iter(scope), 'global').title()}Operations"
        if not (found := self.find(kind, operation=operation, **scope)):
            raise ServiceError("Google no longer knows the operation; run apply again")
        if errors := found.get("error", {}).get("errors"):
            text = "; ".join(f"{each.get('code')}: {each.get('message')}" for each in errors)
            raise (NoCapacityError if NO_CAPACITY.search(text) else ServiceError)(text)
        return None if found["status"] == "DONE" else str(found["status"].lower())
