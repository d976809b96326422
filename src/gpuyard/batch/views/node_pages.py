"""`NodePages`: the dashboard's map of all GPUs with their holders, and its page for one node."""

import asyncio
import json
import time
from collections import defaultdict

from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.runner import NodeDetails
from gpuyard.batch.state.nodes import describe_drain, whole_gpu
from gpuyard.batch.views.jobs import JobQueries
from gpuyard.batch.views.nodes import NodeQueries
from gpuyard.batch.views.throttle import Throttle
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.hardware.links import MEANINGS
from gpuyard.jobs.types import WHOLE
from gpuyard.scheduler.nodes import Node

IDLE_BELOW_PERCENT = 5
_NODES_IN_A_TURN = 100
_LISTED_JOBS = 100


class NodePages:
    def __init__(self, dispatcher: Dispatcher, nodes: NodeQueries) -> None:
        self._dispatcher, self._nodes = dispatcher, nodes
        self._map, self._throttle, self._drawing = "", Throttle(cheap_s=0.01), asyncio.Lock()

    def _describe(self, node: str) -> NodeDetails:
        """The runner's details. A card that a task holds whole has that task's last sample as its load."""
        state, details = self._dispatcher.state, self._dispatcher.runner.node_source.describe(node)
        uses = {
            card: use
            for task in state.cluster.grants_on(node)
            for card, use in self._dispatcher.stats.last_uses(
                state.jobs[task.job].running[task.number], node
            ).items()
        }
        for gpu in details["gpus"] if uses else ():
            if (use := uses.get(gpu["id"])) and (use.part == 1 or gpu.get("kubelet_picks")):
                gpu["utilization"], gpu["memory_used_mib"] = use.busy_percent, use.memory_mib
        return details

    async def map_json(self) -> str:
        """All viewers share one map, so that more viewers take no more of the server."""
        async with self._drawing:
            if self._throttle.is_due:
                self._map = await self._draw_map()
        return self._map

    async def _draw_map(self) -> str:
        names, cost_s, parts = [node.name for node in self._nodes.hosts()], 0.0, list[str]()
        for at in range(0, len(names), _NODES_IN_A_TURN):
            began = time.thread_time()
            nodes = filter(
                None, map(self._dispatcher.state.cluster.nodes.get, names[at : at + _NODES_IN_A_TURN])
            )
            parts += (json.dumps(self._tiles(node, self._describe(node.name))) for node in nodes)
            cost_s += time.thread_time() - began
            await asyncio.sleep(0)
        self._throttle.note_cost(cost_s)
        running = self._dispatcher.state.running_jobs()
        # An array can be both running and pending.
        pending = len(self._dispatcher.state.jobs) - sum(not job.waiting for job in running)
        head = f'"running": {len(running)}, "pending": {pending}, "users": {json.dumps(self._users())}'
        return f'{{{head}, "nodes": [{",".join(parts)}]}}'

    def _users(self) -> list[str]:
        """The names that a search of the map takes for a user's, and not for a part of some other name."""
        state = self._dispatcher.state
        accounts = (*state.cluster.loads, *state.ledger.gpu_s_by_day)
        return sorted({*self._dispatcher.config.users, *(account.user for account in accounts)})

    def node(self, name: str, job_queries: JobQueries) -> Json:
        if not (node := next((each for each in self._nodes.hosts() if each.name == name), None)):
            raise NotFoundError(f"there is no node {name}; the map shows those that there are")
        details = self._describe(name)
        page = self._nodes.resources(node) | self._tiles(node, details)
        readings = {each.get("id"): each for each in details["gpus"]}
        for gpu, card in zip(page["gpus"], node.shape.cards.values(), strict=True):
            seen = readings.get(card.id, {})
            gpu |= {key: seen.get(key) for key in ("uuid", "memory_used_mib", "partitions", "kubelet_picks")}
            gpu["memory_mib"] = seen.get("memory_mib") or card.memory_mib
        drains = [
            {
                "time": each["time"],
                "gpu": each["gpu"],
                "text": ": ".join(filter(None, (f"{each['action']} by {each['user']}", each["reason"]))),
            }
            for each in self._nodes.history(name)
        ]
        jobs = sorted({task.job for task in self._dispatcher.state.cluster.grants_on(name)})
        return page | {
            "links": details["links"],
            "link_meanings": MEANINGS,
            "history": sorted([*details["history"], *drains], key=lambda each: each["time"])[::-1],
            "jobs": [*map(job_queries.job, jobs[:_LISTED_JOBS])],
            "job_count": len(jobs),
            "is_drained": not self._dispatcher.state.nodes.is_available(name),
            "drained_gpus": self._nodes.drained_gpus(name),
            "may_manage": job_queries.caller.is_manager,
        }

    def _tiles(self, node: Node, details: NodeDetails) -> Json:
        """Join what the scheduler knows of a node's GPUs with what the runner has read from them."""
        state, holders, closure = self._dispatcher.state, defaultdict(list), self._nodes.closure(node)
        for task, grant in state.cluster.grants_on(node.name).items():
            job = state.jobs[task.job]
            holder = {"job": job.id, "name": job.name, "owner": job.owner, "share": grant.share / WHOLE}
            for card_id in grant.cards:
                holders[card_id].append(holder | {"task": task.number} if job.spec.is_array else holder)
        readings, gpus = {each.get("id"): each for each in details["gpus"]}, []
        numbers: dict[str, int] = {}
        for card in node.shape.cards.values():
            seen, held = readings.get(card.id, {}), holders.get(card.id, ())
            withheld, drain = node.withheld.get(card.id), state.nodes.drain_of(node.name, card.id)
            drained, problem, other = drain and describe_drain(drain), card.problem, None
            if withheld and withheld.kind == "in_use":
                other = seen.get("other_holder") or withheld.text
            elif withheld and withheld.text != drained:
                problem = problem or withheld.text
            # A sound card can have a problem too, such as MIG instances that have no names.
            is_faulty = problem and (withheld or not seen.get("healthy"))
            utilization = seen.get("utilization")
            if seen.get("lost"):
                tile_state = "lost"
            elif is_faulty:
                tile_state = "unhealthy"
            else:
                tile_state = _tile_state(bool(held or other), utilization, bool(closure or drain or problem))
            number = seen.get("number", numbers.setdefault(whole_gpu(card.id), len(numbers)))
            gpu = {"id": card.id, "number": number, "model": card.model, "state": tile_state, "holders": held}
            known = {"mig": card.mig, "problem": problem, "utilization": utilization, "other_holder": other}
            gpus.append(gpu | {key: value for key, value in known.items() if value is not None})
            if drained:
                gpus[-1]["drained"] = drained
        return {"name": node.name, "pool": details["pool"], "closed": closure and str(closure), "gpus": gpus}


def _tile_state(is_held: bool, utilization: float | None, is_closed: bool) -> str:
    if is_held:
        return "idle" if utilization is not None and utilization < IDLE_BELOW_PERCENT else "busy"
    return "closed" if is_closed else "free"
