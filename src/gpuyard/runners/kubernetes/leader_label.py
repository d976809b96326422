"""The label by which the chart's Service finds the one server pod that leads."""

import asyncio
import logging
import os

from gpuyard.kube.api import CORE, Api
from gpuyard.kube.client import KubeError

log = logging.getLogger(__name__)

POD_VARIABLE = "GPUYARD_SERVER_POD"
"""NAMESPACE/NAME of the server's own pod. The chart sets it together with the database."""
LEADER_LABEL = "gpuyard.io/leader"
_SIBLINGS = ("app.kubernetes.io/instance", "app.kubernetes.io/component")
_CHECK_S, _RETRY_S = 10, 1


async def keep_leader_label(api: Api) -> None:
    """Put the label on this pod, and take it from the others. A dead node's pod stays Ready for a minute."""
    namespace, _, own = os.environ[POD_VARIABLE].partition("/")
    path, said = f"{CORE}/namespaces/{namespace}/pods", ""
    while True:
        try:
            labels = (await api.request("GET", f"{path}/{own}"))["metadata"]["labels"]
            selector = ",".join(f"{name}={labels[name]}" for name in _SIBLINGS)
            for pod in (await api.request("GET", path, labelSelector=selector))["items"]:
                name = pod["metadata"]["name"]
                if pod["metadata"]["labels"].get(LEADER_LABEL) != (wanted := "true" if name == own else None):
                    await api.request(
                        "PATCH", f"{path}/{name}", {"metadata": {"labels": {LEADER_LABEL: wanted}}}
                    )
            said = ""
        except KubeError as error:
            if said != (said := str(error)):
                log.error("the Service may not lead to this server yet: %s", said)
        await asyncio.sleep(_RETRY_S if said else _CHECK_S)
