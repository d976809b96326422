"""The server's end of the socket through which it reaches the commands that a shepherd runs."""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from gpuyard.batch.runner import NotReadyError
from gpuyard.common.errors import NotFoundError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.retry import pauses
from gpuyard.runners.local.shepherd.messages import send_files
from gpuyard.runners.local.shepherd_pool import message_file

_ANSWER_S = 10
_CONNECT_S = 2


class CommandSocket:
    """gpuyard.runners.local.shepherd.commands describes the calls."""

    def __init__(self, spool: Path, ask_to_listen: Callable[[], None]) -> None:
        self._spool, self._ask_to_listen = spool, ask_to_listen

    async def call(self, action: str, name: str, data: bytes = b"", **fields: object) -> tuple[Json, bytes]:
        if not (answer := await self.call_within(_ANSWER_S, action, name, data, **fields)):
            raise NotReadyError("the job's shepherd does not answer")
        return answer

    async def call_within(
        self, wait_s: float, action: str, name: str, data: bytes = b"", **fields: object
    ) -> tuple[Json, bytes] | None:
        """Return None if the shepherd has had no answer by then."""
        text = json.dumps({"action": action, "name": name, **fields}).encode() + b"\n" + data
        with await self._connect() as connection, message_file(text) as file:
            try:
                send_files(connection, b".", [file.fileno()])
                async with asyncio.timeout(wait_s):
                    if not await asyncio.get_running_loop().sock_recv(connection, 1):
                        raise ConnectionError
            except TimeoutError:
                return None
            except ConnectionError as error:
                raise NotReadyError("the job is ending") from error
            head, _, data = file.read().partition(b"\n")
        answer: Json = json.loads(head)
        if answer.get("is_unknown"):
            raise NotFoundError(
                "the command is gone: its job was run anew, or its client was silent too long"
            )
        if "refusal" in answer:
            raise RefusedError(answer["refusal"])
        return answer, data

    async def _connect(self) -> socket.socket:
        waited_s = 0.0
        for pause_s in pauses(first_s=0.002, longest_s=0.2):
            with ExitStack() as on_failure:
                connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                on_failure.enter_context(connection)
                if self._try_to_connect(connection):
                    on_failure.pop_all()
                    return connection
            if waited_s > _CONNECT_S:
                break
            if not waited_s:
                self._ask_to_listen()
            await asyncio.sleep(pause_s)
            waited_s += pause_s
        raise NotReadyError("the job is starting or ending")

    def _try_to_connect(self, connection: socket.socket) -> bool:
        try:
            folder = os.open(self._spool, os.O_PATH)
        except FileNotFoundError:
            return False
        try:
            # The folder's own path may be too long for a socket's address.
            return not connection.connect_ex(f"/proc/self/fd/{folder}/commands")
        finally:
            os.close(folder)
