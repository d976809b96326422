"""The shepherd's loop over attempts, its guard, and the starter from which both are forked."""

from __future__ import annotations

import gc
import os
import signal
import socket
from contextlib import suppress

from gpuyard.runners.local.shepherd.attempt import run_attempt
from gpuyard.runners.local.shepherd.children import listen_for_signals, received_signals
from gpuyard.runners.local.shepherd.errors import describe
from gpuyard.runners.local.shepherd.kernel import PR_SET_CHILD_SUBREAPER, prctl
from gpuyard.runners.local.shepherd.launcher import Launcher
from gpuyard.runners.local.shepherd.messages import receive_files, send_files
from gpuyard.runners.local.shepherd.processes import PASSED_ON, signal_all


def _serve(server: socket.socket, lock_sender: socket.socket, lock_holder: socket.socket) -> None:
    """Run the attempts that the server sends, until it closes the socket."""
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    listen_for_signals()
    launcher = Launcher()
    while files := receive_files(server)[1]:
        request_file, control, *locks = files
        # Signals that came between two attempts are meant for neither.
        received_signals()
        # The guard has this socket open too, so locks that wait in it stay held until the guard exits.
        if locks:
            send_files(lock_sender, b".", locks)
        if obstacle := run_attempt(request_file, control, launcher):
            server.send(os.fsencode(obstacle))
        if locks:
            lock_holder.recv(1)
        # The locks go first, so that they are free when the server sees the FIFO close.
        for file in (*locks, control, request_file):
            os.close(file)
        launcher.wait_for_work(server)


def _guard(shepherd: int) -> None:
    """Wait for the shepherd to exit, and then kill whatever it has left running."""
    os.waitpid(shepherd, 0)
    while True:
        signal_all(signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def _start_shepherd(server: socket.socket) -> None:
    """Make this child of the starter a guard, with a shepherd as its child."""
    os.setsid()
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A job inherits ignored signals, but not handlers.
    for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, *PASSED_ON):
        signal.signal(number, lambda *_: None)
    lock_sockets = socket.socketpair()
    if shepherd := os.fork():
        server.close()
        _guard(shepherd)
    else:
        _serve(server, *lock_sockets)


def _refuse(server: socket.socket, error: OSError) -> None:
    """Say why there is no shepherd, and drop the attempt's files, which tells the server to look."""
    with suppress(OSError):
        server.send(os.fsencode(describe(error)))
        server.recv(16, socket.MSG_DONTWAIT)


def main() -> None:
    """Be the starter: fork a shepherd for each socket that the server sends, until it closes this one."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        # The kernel then reaps the guards.
        signal.signal(number, signal.SIG_IGN if number == signal.SIGCHLD else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # This imports what `execvpe` would, which a job's owner may have no right to read.
    os.get_exec_path()
    # A collection would touch every page, and each is copied after a fork.
    gc.freeze()
    orders = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    while files := receive_files(orders)[1]:
        with socket.socket(fileno=files[0]) as server:
            try:
                if os.fork():
                    continue
            except OSError as error:
                _refuse(server, error)
                continue
            orders.close()
            _start_shepherd(server)
            return
