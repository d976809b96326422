"""`Launches`: what each job runs. Equal texts are stored once, and an environment only while it is needed."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuyard.batch.storage.encoding import to_json
from gpuyard.batch.storage.engine import Engine
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import LaunchSpec

# Enough that nobody can find a text with the hash of someone else's.
_HASH_BYTES = 16


class KeptLaunch(NamedTuple):
    """What outlasts a job."""

    fields: Json
    """The fields of its `LaunchSpec`, without the environment."""
    variables: list[str]
    """The names in its environment."""


class Launches:
    """Methods that write must be called inside a transaction."""

    def __init__(self, engine: Engine) -> None:
        self._execute, self._execute_many = engine.execute, engine.execute_many
        self.has_erased = True
        """The write-ahead log may still hold secrets that have been erased from the database."""

    def add(self, launches: Iterable[tuple[int, Json]]) -> None:
        texts, rows = dict[bytes, str](), []

        def shared(value: object) -> bytes:
            text = to_json(value)
            texts[key := hashlib.sha256(text.encode()).digest()[:_HASH_BYTES]] = text
            return key

        # The jobs of one submission mostly share these, and to compare is far quicker than to encode.
        last_script = last_environment = script_key = names_key = environment_key = None
        for job, launch in launches:
            fields = dict(launch)
            script, environment = fields.pop("script", None), fields.pop("environment", {})
            if script != last_script:
                last_script, script_key = script, None if script is None else shared(script)
            if environment is not last_environment and environment != last_environment:
                last_environment, names_key = environment, shared(list(environment))
                environment_key = shared(environment) if environment else None
            rows.append((job, to_json(fields), script_key, names_key, environment_key))
        uses = Counter(key for row in rows for key in row[2:])
        self._execute_many(
            "INSERT INTO shared_text VALUES (?, ?, ?)"
            " ON CONFLICT (hash) DO UPDATE SET uses = shared_text.uses + excluded.uses",
            [(key, uses[key], text) for key, text in texts.items()],
        )
        self._execute_many("INSERT INTO launch VALUES (?, ?, ?, ?, ?)", rows)

    def delete(self, jobs: list[int]) -> None:
        rows = self._execute("SELECT script, variables, environment FROM launch WHERE job = ANY(?)", jobs)
        self._execute("DELETE FROM launch WHERE job = ANY(?)", jobs)
        self._release(Counter(key for row in rows for key in row if key))

    def erase_environments(self, jobs: list[int]) -> None:
        """Environments often hold secrets."""
        where = "WHERE job = ANY(?) AND environment IS NOT NULL"
        if rows := self._execute(f"SELECT environment, count(*) FROM launch {where} GROUP BY 1", jobs):
            self._execute(f"UPDATE launch SET environment = NULL {where}", jobs)
            self._release({row[0]: row[1] for row in rows})

    def _release(self, uses: Mapping[bytes, int]) -> None:
        for key, count in uses.items():
            if self._execute("SELECT uses FROM shared_text WHERE hash = ?", key)[0][0] > count:
                self._execute("UPDATE shared_text SET uses = uses - ? WHERE hash = ?", count, key)
            else:
                self._execute("DELETE FROM shared_text WHERE hash = ?", key)
                self.has_erased = True

    def load(self, job: int) -> LaunchSpec:
        fields, environment = self._read(job, "environment")
        return LaunchSpec(
            **{"command": [], "cwd": None, **fields}, environment=json.loads(environment or "{}")
        )

    def kept(self, job: int) -> KeptLaunch | None:
        """None for a job from a version of the database that kept neither."""
        fields, names = self._read(job, "variables")
        return KeptLaunch(fields, json.loads(names)) if names else None

    def _read(self, job: int, column: str) -> tuple[Json, str | None]:
        """The fields with the script, and the shared text that this column names."""
        rows = self._execute(
            "SELECT launch.launch, (SELECT text FROM shared_text WHERE hash = script),"
            f" (SELECT text FROM shared_text WHERE hash = {column}) FROM launch WHERE job = ?",
            job,
        )
        if not rows:
            raise NotFoundError(f"there is no job {job}; see `gpuyard jobs --all`")
        launch, script, text = rows[0]
        return json.loads(launch) | ({"script": json.loads(script)} if script else {}), text
