"""The shell that the server keeps open in a pod, to call the functions of control.sh.

The job's owner can write to it too, so what comes back is bounded and is believed only about that job.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable

from gpuyard.kube.api import Api
from gpuyard.kube.client import KubeError
from gpuyard.kube.exec import STDOUT, Exec
from gpuyard.runners.kubernetes.worker.kit import shell_program

MAX_ANSWER_BYTES = 16 << 20
_MAX_NOTICE_BYTES = 16 << 10
_TIMEOUT_S = 30


class WorkerSession:
    def __init__(self, api: Api, pod_path: str, on_notice: Callable[[str], None], term: int = 0) -> None:
        """`on_notice` gets each line that the pod sends unasked, and an empty one when the shell has gone."""
        self.is_open = True
        self._on_notice = on_notice
        self._token = os.urandom(12).hex()
        self._answer, self._notice = bytearray(), b""
        self._waiting: deque[asyncio.Future[bytes]] = deque()
        self._exec = Exec(api, pod_path, ["/bin/sh"], self._receive)
        self._exec.ended.add_done_callback(lambda _: self.close(self._exec.end_reason))
        self._exec.send(shell_program("control") + b"control %d\n" % term)

    async def ask(self, commands: str) -> bytes:
        """Run shell commands and return what they print. None of them runs unless all have arrived."""
        if not self.is_open:
            raise KubeError(self._exec.end_reason)
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[bytes] = loop.create_future()
        self._waiting.append(answer)
        self._exec.send(os.fsencode(f"{{ {commands}\n}} < /dev/null; printf {self._token}\n"))
        timeout = loop.call_later(_TIMEOUT_S, self.close, "it does not answer")
        try:
            return await answer
        finally:
            timeout.cancel()

    def close(self, why: str) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._exec.close()
        for answer in self._waiting:
            if not answer.done():
                answer.set_exception(KubeError(why))
        self._on_notice("")

    def _receive(self, channel: int, data: bytes) -> None:
        if not self.is_open:
            return
        if channel != STDOUT:
            *lines, rest = (self._notice + data).split(b"\n")
            self._notice = rest[:_MAX_NOTICE_BYTES]
            for line in filter(None, lines):
                self._on_notice(line[:_MAX_NOTICE_BYTES].decode(errors="replace"))
            return
        token = self._token.encode()
        searched = max(0, len(self._answer) - len(token))
        self._answer += data
        while self._waiting and (end := self._answer.find(token, searched)) >= 0:
            if not (answer := self._waiting.popleft()).done():
                answer.set_result(bytes(self._answer[:end]))
            del self._answer[: end + len(token)]
            searched = 0
        if len(self._answer) > MAX_ANSWER_BYTES:
            self.close("it sends more than it was asked for")
