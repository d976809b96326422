"""The client that a pod is given, and the relay through which it reaches the server."""

import asyncio
import io
import os
import pkgutil
import socket
import subprocess
import zipfile

import pytest

from gpuyard import client, gridengine, slurm
from gpuyard.runners.kubernetes.client import bundle
from gpuyard.runners.kubernetes.client.relay import Relay, RelayError


def test_the_copied_python_imports_every_command(tmp_path):
    for name, source in bundle.interpreter().items():
        (tmp_path / name).write_bytes(source if isinstance(source, bytes) else source.read_bytes())
    (tmp_path / bundle.LOADER).chmod(0o755)
    zipfile.ZipFile(io.BytesIO(bundle.packages(with_libraries=True))).extractall(tmp_path)
    found = (
        pkgutil.walk_packages(each.__path__, f"{each.__name__}.") for each in (client, gridengine, slurm)
    )
    with_tls = {"gpuyard.client.remote", "gpuyard.client.invitations"}
    names = {module.name for package in found for module in package} - with_tls
    modules = ", ".join(["gpuyard.cli.main", "pydantic.type_adapter", *names])
    program = (
        f"import sys, asyncio, {modules}; print(*(getattr(m, '__file__', '') for m in sys.modules.values()))"
    )
    command = [tmp_path / bundle.LOADER, "--library-path", tmp_path, tmp_path / bundle.PYTHON, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, env={})
    assert (result.stderr, {each for each in result.stdout.split() if str(tmp_path) not in each}) == (
        "",
        set(),
    )
    command[-1] = "from gpuyard.cli.main import main; main()"
    script = {"input": "#$ -N named\ntrue", "capture_output": True, "text": True, "env": {}}
    result = subprocess.run([*command, "submit", "--dry-run", "/dev/stdin"], **script)
    assert (result.stderr, "named" in result.stdout) == ("", True)


def test_a_connection_that_is_not_read_holds_up_no_other():
    data = os.urandom(3 << 20)

    async def pair():
        return [await asyncio.open_connection(sock=each) for each in socket.socketpair()]

    async def scenario():
        loop, accepted = asyncio.get_running_loop(), asyncio.Queue()

        async def connect():
            near, far = await pair()
            accepted.put_nowait(far)
            return near

        in_pod = Relay(lambda frame: loop.call_soon(on_server.receive, frame))
        on_server = Relay(lambda frame: loop.call_soon(in_pod.receive, frame), connect)
        clients, servers, carrying = [], [], []
        for _ in range(2):
            near, far = await pair()
            carrying.append(asyncio.create_task(in_pod.carry(*far)))
            clients.append(near)
            servers.append(await accepted.get())
            servers[-1][1].write(data)
            servers[-1][1].close()
        received = [await reader.read() for reader, _ in reversed(clients)]
        for _, writer in clients:
            writer.close()
        await asyncio.gather(*carrying)
        return received

    assert asyncio.run(asyncio.wait_for(scenario(), 60)) == [data, data]


def test_the_relay_refuses_what_is_no_frame():
    with pytest.raises(RelayError):
        Relay(lambda frame: None).receive(b"some text that a job has written")
