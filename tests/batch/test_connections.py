"""Clients that stall on the TCP port, and the health checks."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from gpuyard.jobs.home import Home
from gpuyard.server import http_servers, protocol
from gpuyard.server.app import create_app
from gpuyard.server.app_state import AppState
from gpuyard.server.auth import AuthMiddleware
from gpuyard.server.user_resolver import UserResolver
from tests.support.fake_runner import fake_runner, open_dispatcher, service_of


@asynccontextmanager
async def serving(folder):
    """Gives the dispatcher, and a function that connects and sends a text, with a valid token for TOKEN."""
    async with open_dispatcher(folder / "jobs.db", fake_runner(1)) as dispatcher:
        state = AppState(dispatcher, Home(folder), None, sys.exit)
        token = state.tokens.create(service_of(dispatcher).caller.name, "test")["token"]
        server = http_servers._Server(
            AuthMiddleware(create_app(state), state, UserResolver(dispatcher)), None
        )
        listener, writers = socket.create_server(("127.0.0.1", 0)), []

        async def send(text):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(text.replace("TOKEN", f"Host: x\r\nAuthorization: Bearer {token}").encode())
            writers.append(writer)
            return reader, writer

        task = asyncio.create_task(server.serve([listener]))
        yield dispatcher, send
        for writer in writers:
            writer.close()
        server.should_exit = True
        dispatcher.feed.close()
        await task


@pytest.mark.parametrize(
    "start",
    [
        "",
        "GET /v1/jobs HTTP/1.1\r\nX: ",
        "POST /v1/jobs HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n",
        "POST /v1/jobs HTTP/1.1\r\nTOKEN\r\nContent-Length: 99999\r\n\r\n",
    ],
)
def test_a_client_that_stalls_or_trickles_is_cut_off_and_one_that_waits_is_not(tmp_path, monkeypatch, start):
    monkeypatch.setattr(protocol, "CHECK_PERIOD_S", 0.3)

    async def run():
        async with serving(tmp_path) as (dispatcher, send):
            follower, _ = await send("GET /v1/events HTTP/1.1\r\nTOKEN\r\n\r\n")
            await follower.readuntil(b": waiting")
            reader, writer = await send(start)
            while not writer.is_closing() and not reader.at_eof():
                writer.write(b"x" if start else b"")
                with suppress(TimeoutError, ConnectionError):
                    await asyncio.wait_for(reader.read(1 << 16), 0.05)
            dispatcher.feed.publish([{"type": "submitted"}], [])
            await follower.readuntil(b"event: submitted")

    asyncio.run(asyncio.wait_for(run(), 60))


def test_the_health_check_names_a_runners_problem_and_the_probe_still_passes(tmp_path):
    async def run():
        async with serving(tmp_path) as (dispatcher, send):

            async def get(path):
                return await (await send(f"GET {path} HTTP/1.0\r\n\r\n"))[0].read()

            assert b" 200 " in await get("/healthz")
            dispatcher.runner.problem = lambda: "the token has expired"
            answer = await get("/healthz")
            assert (b" 503 " in answer, b"the token has expired" in answer) == (True, True)
            assert b" 200 " in await get("/livez")

    asyncio.run(run())
