"""The server's side of a pod's client: it copies the client there, and passes on its connections."""

import asyncio
import logging
import os
import platform
import shlex
import socket
from contextlib import suppress
from pathlib import Path

from gpuyard.common.background import start_background
from gpuyard.common.errors import GpuyardError
from gpuyard.common.retry import pauses
from gpuyard.common.text import listed
from gpuyard.dialects.gridengine.architectures import arch_name
from gpuyard.jobs.home import RELAY_ADDRESS, Home
from gpuyard.kube.client import KubeError
from gpuyard.kube.exec import STDOUT
from gpuyard.runners.kubernetes.client import bundle
from gpuyard.runners.kubernetes.client.in_pod import CLIENT_FOLDER, RELAY, TOKEN_FILE, main
from gpuyard.runners.kubernetes.client.relay import Relay, RelayError, Streams
from gpuyard.runners.kubernetes.pods.manager import Pod
from gpuyard.runners.kubernetes.worker.kit import SCRATCH
from gpuyard.runners.kubernetes.worker.upload import PodError, last_line, upload

log = logging.getLogger(__name__)

_START = f"{CLIENT_FOLDER}/start"
_PACKAGES = f"{CLIENT_FOLDER}/packages"
_FIND_PYTHON = "python3 -I -c 'import sys, zlib; print(sys.executable * (sys.version_info >= (3, 11)))'"
_MOST_UNSENT = 4096
_OPTIONS = ["-I", "-S", "-X", "utf8"]


class ClientLink:
    """It does nothing until a command in the pod asks for the server."""

    def __init__(self, pod: Pod, credential: str, home: Home) -> None:
        self._pod, self._credential, self._home = pod, credential, home
        self._serving: asyncio.Task[None] | None = None
        pod.on_client_wanted = self._start

    def close(self) -> None:
        self._pod.on_client_wanted = lambda: None
        if self._serving:
            self._serving.cancel()

    def _start(self) -> None:
        self._serving = self._serving or start_background(self._serve())

    async def _serve(self) -> None:
        for pause_s in pauses(0.5):
            with suppress(KubeError):
                try:
                    await self._install()
                    await self._relay()
                except KubeError:
                    raise
                except (GpuyardError, OSError) as error:
                    log.warning("the pod %s can't run gpuyard's commands: %s", self._pod.name, error)
                    await self._pod.ask(f"printf '%s\\n' {shlex.quote(str(error))} > {SCRATCH}/relay.error")
                    return
            await asyncio.sleep(pause_s)

    async def _install(self) -> None:
        pod = self._pod
        if await pod.ask(f"[ ! -s {_START} ] || echo installed"):
            return
        if lacking := (await pod.ask("lacking head mkdir chmod")).decode(errors="replace").split()[:3]:
            raise PodError(f"the job's image lacks {listed(lacking)}, which gpuyard's commands need in a pod")
        await pod.ask(f"mkdir -p {CLIENT_FOLDER}")
        can_run_own = pod.host.arch == arch_name(platform.machine())
        files: dict[str, Path | bytes] = {
            "packages.zip": await asyncio.to_thread(bundle.packages, can_run_own)
        }
        if can_run_own:
            files |= await asyncio.to_thread(bundle.interpreter)
            loader, program = (f"{CLIENT_FOLDER}/{name}" for name in (bundle.LOADER, bundle.PYTHON))
            python, finish = (
                [loader, "--library-path", CLIENT_FOLDER, program],
                [f"chmod +x {loader} {program}"],
            )
        elif found := os.fsdecode(await pod.ask(f"{_FIND_PYTHON} 2> /dev/null")).strip():
            python, finish = [found], []
        else:
            raise PodError("on this node's architecture, the job's image needs Python 3.11 or later for this")
        unpack = f"import zipfile; zipfile.ZipFile('{_PACKAGES}.zip').extractall('{_PACKAGES}')"
        enter = f"import sys; sys.path.insert(0, '{_PACKAGES}'); from {main.__module__} import main; main()"
        start = f'exec {shlex.join([*python, *_OPTIONS, "-c", enter])} "$@"'
        finish += [
            shlex.join([*python, *_OPTIONS, "-c", unpack]),
            f"printf '%s\\n' {shlex.quote(start)} > {_START}",
        ]
        await upload(
            pod, [(f"{CLIENT_FOLDER}/{name}", each) for name, each in files.items()], " && ".join(finish)
        )

    async def _relay(self) -> None:
        complaint = bytearray()

        def receive(channel: int, data: bytes) -> None:
            if channel != STDOUT:
                complaint[:] = (complaint + data)[-1000:]
                return
            try:
                relay.receive(data)
            except RelayError:
                session.close()
            if session.backlog > _MOST_UNSENT:
                session.close()

        await self._pod.ask(f"printf %s {shlex.quote(self._credential)} > {TOKEN_FILE}")
        session = self._pod.run(f"set -- {RELAY}; . {_START}", receive)
        relay = Relay(session.send, self._connect)
        try:
            await asyncio.wait([session.ended])
        finally:
            session.close()
            relay.close()
        if session.exit_status == 1:
            raise PodError(f"the relay to the server has failed: {last_line(complaint)}")

    async def _connect(self) -> Streams:
        """Connect to the server's socket, from an address that tells it to go by the token alone."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.bind(RELAY_ADDRESS + os.urandom(8).hex().encode())
            self._home.at_socket(connection.connect)
        except OSError:
            connection.close()
            raise
        return await asyncio.open_unix_connection(sock=connection)
