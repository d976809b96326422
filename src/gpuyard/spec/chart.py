"""The Helm chart's values: from a spec's pools, and their JSON Schema."""

import re
from pathlib import Path
from typing import Any

from gpuyard.common.errors import RefusedError
from gpuyard.common.labels import POOL_LABEL
from gpuyard.spec.agent import AgentSettings
from gpuyard.spec.agent_file import settings_for
from gpuyard.spec.fields import HOST_PATH_PATTERN, NAME_PATTERN
from gpuyard.spec.schema import ClusterSpec, Pool

CHART = Path(__file__).parents[1] / "chart"


def pools_with_agents(spec: ClusterSpec) -> dict[str, Pool]:
    """The pools that get a DaemonSet. One whose hosts run the agent as a service does not."""
    return {
        name: pool
        for name, pool in spec.pools.items()
        if pool.use == "containers"
        and (pool.gpu or pool.hosts)
        and not (pool.agent and pool.agent.kubeconfig)
    }


def chart_values(spec: ClusterSpec) -> dict[str, Any]:
    if not (pools := pools_with_agents(spec)):
        raise RefusedError(
            "no pool is left for the chart: it takes those with GPUs for containers, "
            "and no kubeconfig under [agent]"
        )
    return {
        "pools": {
            name: {**_nodes_of(name, pool), "agent": settings_for(pool)} for name, pool in pools.items()
        }
    }


def _nodes_of(name: str, pool: Pool) -> dict[str, Any]:
    hosts = [(target.address or "").lower() for target in pool.targets()]
    if not hosts or not all(re.fullmatch(r"[a-z][-a-z0-9.]*", host) for host in hosts):
        return {"nodeSelector": {POOL_LABEL: name}}
    # A kubelet goes by its host's name, with or without the domain.
    names = (each for host in hosts for each in (host, host.partition(".")[0]))
    return {"hostnames": [each for each in dict.fromkeys(names) if len(each) <= 63]}


def values_schema() -> dict[str, Any]:
    def table(**properties: object) -> dict[str, object]:
        return {"type": "object", "additionalProperties": False, "properties": properties}

    settings = AgentSettings.model_json_schema()
    text, objects = {"type": "string"}, {"type": "array", "items": {"type": "object"}}
    texts = {"type": "array", "items": text}
    agent, selector = {"$ref": "#/$defs/AgentSettings"}, {"type": "object", "additionalProperties": text}
    pool = table(
        agent=agent, nodeSelector=selector, hostnames={"type": "array", "items": text, "minItems": 1}
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {**settings.pop("$defs"), "AgentSettings": settings},
        **table(
            image=table(
                repository=text,
                tag={"type": ["string", "integer"]},
                pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            ),
            imagePullSecrets=objects,
            agents={"type": "boolean"},
            agent=agent,
            nodeSelector=selector,
            pools={
                "type": "object",
                "propertyNames": {"pattern": NAME_PATTERN},
                "additionalProperties": pool,
            },
            tolerations=objects,
            kubeletDir={"type": "string", "pattern": HOST_PATH_PATTERN},
            port={"type": "integer", "minimum": 1, "maximum": 65535},
            metricsSecret=text,
            hostNetwork={"type": "boolean"},
            priorityClassName=text,
            resources={"type": "object"},
            extraEnv=objects,
            server=table(
                enabled={"type": "boolean"},
                config=text,
                jobsNamespace=text,
                storage=table(size=text, className=text, local=table(node=text, path=text)),
                database=table(url=text, secret=text, standby={"type": "boolean"}),
                backupClaim=text,
                serviceType={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
                nodePort={"type": "integer", "minimum": 0, "maximum": 65535},
                serviceAnnotations=selector,
                loadBalancerSourceRanges=texts,
                tlsSecret=text,
                hostnames=texts,
                nodeSelector=selector,
                tolerations=objects,
                resources={"type": "object"},
                extraEnv=objects,
            ),
            up=table(spec=text, chart=text, sharedFolders=texts),
            # Helm adds this where the chart is part of another.
            **{"global": {"type": "object"}},
        ),
    }
