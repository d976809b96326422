"""Whichever call fails on the way to a running task, the task runs once or goes back to the queue."""

import asyncio
import errno
import os
import socket
import subprocess
import threading
from dataclasses import replace
from itertools import count

import pytest

from gpuyard.common.errors import GpuyardError
from gpuyard.runners.local import shepherd_pool, shepherd_request
from tests.runners.test_contract import LocalSite, until

FAULTY_SHEPHERD = """
import errno, itertools, os, runpy
numbers = itertools.count()
def faulty(call):
    def wrapper(*words, **options):
        # The last write to the status file comes after the job has run.
        if next(numbers) == {at} and "exit_status" not in str(words):
            open({mark!r}, "w").close()
            raise OSError(errno.EAGAIN, "injected")
        return call(*words, **options)
    return wrapper
for name in ("open", "pipe", "fork", "mkdir", "rename", "pwrite", "setsid", "execve", "posix_spawn"):
    setattr(os, name, faulty(getattr(os, name)))
runpy.run_path({program!r}, run_name="__main__")
"""
SERVER_CALLS = [
    *((os, name) for name in ("open", "mkdir", "mkfifo", "statvfs", "memfd_create") if hasattr(os, name)),
    *((socket, name) for name in ("socketpair", "send_fds")),
    (subprocess, "Popen"),
    (threading.Thread, "start"),
]


def new_site(folder, script="echo x >> runs", **launch):
    folder.mkdir()
    site = LocalSite(folder)
    site.launch = replace(site.launch, command=["/bin/sh", "-c", script], **launch)
    return site


async def outcome(site, arm=lambda: None):
    async with site.open() as runner:
        arm()
        try:
            runner.start(site.prepare(runner), site.launch)
        except (OSError, GpuyardError):
            return "not started"
        await until(lambda: site.listener.reports)
        return site.listener.reports[0][1]


@pytest.mark.parametrize("forks", [False, True])
def test_each_call_of_the_shepherd_fails_in_turn(tmp_path, monkeypatch, forks):
    program, outcomes = str(shepherd_pool.PROGRAM), set()
    for at in count():
        site = new_site(tmp_path / str(at), limits={"CPU": 600} if forks else {}, stdout_path=None)
        wrapper, mark = site.folder / "faulty.py", site.folder / "failed"
        wrapper.write_text(FAULTY_SHEPHERD.format(at=at, mark=str(mark), program=program))
        monkeypatch.setattr(shepherd_pool, "PROGRAM", wrapper)
        outcomes.add((asyncio.run(outcome(site)), int(site.runs())))
        if not mark.exists():
            break
    assert outcomes == {("not started", 0), ("succeeded", 1)}


def test_each_call_of_the_server_fails_in_turn(tmp_path):
    outcomes = set()
    for at in count():
        site, numbers = new_site(tmp_path / str(at), stdin_stream=True), count()
        with pytest.MonkeyPatch.context() as patch:

            def faulty(call, numbers=numbers, at=at):
                def wrapper(*words, **options):
                    if next(numbers) == at:
                        raise OSError(errno.ENOSPC, "injected")
                    return call(*words, **options)

                return wrapper

            def arm(patch=patch, faulty=faulty):
                for owner, name in SERVER_CALLS:
                    patch.setattr(owner, name, faulty(getattr(owner, name)))

            outcomes.add((asyncio.run(outcome(site, arm)), int(site.runs())))
        if next(numbers) <= at:
            break
    assert outcomes == {("not started", 0), ("succeeded", 1)}


def test_the_silence_of_a_client_is_no_end_of_input(tmp_path, monkeypatch):
    monkeypatch.setattr(shepherd_request, "INPUT_TIMEOUT_S", 0.01)
    assert asyncio.run(outcome(new_site(tmp_path / "site", "cat", stdin_stream=True))) == "failed"


def test_a_starter_that_is_killed_is_replaced(tmp_path):
    async def scenario(site):
        async with site.open() as runner:
            starter = runner._shepherds._starter._process
            starter.kill()
            starter.wait()
            runner.start(site.prepare(runner), site.launch)
            await until(lambda: site.listener.reports)

    asyncio.run(scenario(site := new_site(tmp_path / "site")))
    assert (site.listener.reports[0][1], site.runs()) == ("succeeded", 1)
