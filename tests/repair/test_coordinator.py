"""The drain that goes with a reboot, in a real dispatcher and store."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gpuyard.batch.caller import Caller
from gpuyard.batch.node_service import NodeService
from gpuyard.batch.repairs import RepairCoordinator
from gpuyard.batch.views.nodes import NodeQueries
from gpuyard.common.errors import ForbiddenError, RefusedError
from gpuyard.health.repairs import EndedOrder
from gpuyard.repair.messages import Report, Request
from tests.batch.queue import with_queue
from tests.support.fake_runner import someone


class Server:
    def __init__(self, queue):
        self.coordinator = RepairCoordinator(queue.dispatcher)
        self.board, self.manager = self.coordinator.board, NodeService(queue.dispatcher, queue.service.caller)
        self._nodes = NodeQueries(queue.dispatcher)

    def ask(self, id):
        request = Request(id=id, step="reboot", cards=("3",), needs_drain=True, is_draining=True)
        self.board.report("n0", Report(request=request))

    @property
    def turn(self):
        return self.board.turns and self.board.turns.by_node.get("n0")

    async def expect(self, state, stage):
        async with asyncio.timeout(30):
            while ((node := self._nodes.status("n0"))["state"], self.turn and self.turn.stage) != (
                state,
                stage,
            ):
                await asyncio.sleep(0.01)
        return node["reason"]

    async def order(self):
        await self.manager.set_node_state(["n0"], False, "new kernel", reboots=True)


@asynccontextmanager
async def serving(queue):
    server = Server(queue)
    running = asyncio.create_task(server.coordinator.run())
    yield server
    running.cancel()


@pytest.mark.both_stores
@with_queue
async def test_a_node_is_drained_for_its_reboot_and_resumed_after_it(queue):
    job = await queue.submit()
    async with serving(queue) as server:
        server.ask("a")
        assert await server.expect("draining", "draining") == "it reboots once it is empty, to repair 3"
        await queue.end(job)
        await server.expect("drained", "acting")
    async with serving(queue) as server:
        server.board.report("n0", Report())
        await server.expect("idle", None)


@with_queue
async def test_a_managers_own_drain_outlasts_the_repair(queue):
    async with serving(queue) as server:
        server.ask("a")
        await server.expect("drained", "acting")
        await server.manager.set_node_state(["n0"], False, "a fan")
        server.board.report("n0", Report())
        assert await server.expect("drained", None) == "a fan"


@with_queue
async def test_an_order_to_reboot_is_refused_cancelled_or_fails_with_its_reason(queue):
    async with serving(queue) as server:
        with pytest.raises(RefusedError, match="no gpuyard agent"):
            await server.order()
        server.board.report("n0", Report())
        await server.order()
        await server.expect("drained", "draining")
        await server.manager.set_node_state(["n0"], True, "")
        await server.expect("idle", None)
        await server.order()
        server.ask(server.turn.id)
        await server.expect("drained", "acting")
        server.board.report("n0", Report(ended_order=EndedOrder(server.turn.id, "it was inhibited")))
        assert await server.expect("drained", None) == "its reboot failed: it was inhibited"
        with pytest.raises(ForbiddenError):
            await server.coordinator.close_breaker(Caller(someone("user1"), ()))


@with_queue
async def test_a_task_that_can_not_be_killed_does_not_keep_its_node_from_the_reboot(queue, monkeypatch):
    monkeypatch.setattr(queue.runner, "signal", lambda *_: None)
    monkeypatch.setattr("gpuyard.batch.repairs._STUCK_S", 0)
    await queue.configure(max_grace_s=0)
    job = await queue.submit()
    async with serving(queue) as server:
        server.ask("a")
        await server.expect("draining", "draining")
        await queue.act("cancel", job)
        await server.expect("draining", "acting")
