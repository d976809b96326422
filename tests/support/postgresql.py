"""Debian's PostgreSQL, as a process of the tests. No service is involved."""

import os
import secrets
import signal
import socket
import subprocess
from urllib.parse import quote

import psycopg

from tests.support.requirements import require_tool
from tests.support.waiting import until
from tests.tools.table import POSTGRESQL

# It refuses to run as root. In a user namespace it has another uid, and can still read root's cache.
_NOT_ROOT = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PostgreSQLServer:
    def __init__(self, folder, host="127.0.0.1", prefix=(), password=None):
        """`prefix` is a command that enters the network namespace which has the address `host`."""
        self.folder, self.host, self.port, self.password = folder, host, _free_port(), password
        self._tool, self._prefix = require_tool(POSTGRESQL), prefix
        self._variables = {**os.environ, "LD_LIBRARY_PATH": str(self._tool / "lib")}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "password").write_text(password or "unused")
        options = ["-U", "gpuyard", "-E", "UTF8", "--no-locale", "--no-sync", "--pwfile", folder / "password"]
        subprocess.run(
            self._command("initdb", *options), env=self._variables, check=True, capture_output=True
        )
        (folder / "data/pg_hba.conf").write_text(
            f"local all all trust\nhost all all all {'scram-sha-256' if password else 'trust'}\n"
        )
        self.start()

    def _command(self, program, *arguments):
        return [
            *self._prefix,
            *_NOT_ROOT,
            self._tool / "bin" / program,
            "-D",
            self.folder / "data",
            *arguments,
        ]

    def start(self):
        # Its files need not outlast this machine.
        options = ["-h", self.host, "-p", str(self.port), "-k", self.folder, "-F"]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command("postgres", *options), env=self._variables, stdout=log, stderr=log
            )
        until(self._answers)

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False

    def execute(self, statement):
        with psycopg.connect(
            host=str(self.folder), port=self.port, user="gpuyard", dbname="postgres", autocommit=True
        ) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def new_url(self):
        """The address of an empty schema, which is far quicker to make than a database."""
        self.execute(f"CREATE SCHEMA {(schema := f'site_{secrets.token_hex(4)}')}")
        options = quote(f"-csearch_path={schema}")
        return f"postgresql://gpuyard@{self.host}:{self.port}/postgres?options={options}"

    def stop(self):
        """It ends every session."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()
