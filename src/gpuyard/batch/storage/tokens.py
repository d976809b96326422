"""Bearer tokens. Each names one user, and only its hash is stored."""

import hashlib
import secrets
import time

from gpuyard.batch.storage.database import Database
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json


class Tokens:
    def __init__(self, database: Database) -> None:
        self._execute, self._next_id = database.execute, database.next_id

    def create(self, user: str, name: str) -> Json:
        token_id, token = self._next_id("token"), f"gpuyard_{secrets.token_urlsafe(32)}"
        statement = 'INSERT INTO token (id, "user", name, hash, created_at) VALUES (?, ?, ?, ?, ?)'
        self._execute(statement, token_id, user, name, _hash(token.encode()), time.time())
        return {"id": token_id, "token": token}

    def user_of(self, token: bytes) -> str | None:
        return next(
            (row[0] for row in self._execute('SELECT "user" FROM token WHERE hash = ?', _hash(token))), None
        )

    def of_user(self, user: str) -> list[Json]:
        rows = self._execute('SELECT id, name, created_at FROM token WHERE "user" = ? ORDER BY id', user)
        return [dict(row) for row in rows]

    def revoke(self, user: str, token_id: int) -> None:
        if not self._execute('SELECT 1 FROM token WHERE id = ? AND "user" = ?', token_id, user):
            raise NotFoundError(f"there is no token {token_id}; see `gpuyard token list`")
        self._execute("DELETE FROM token WHERE id = ?", token_id)


def _hash(token: bytes) -> str:
    # A token is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token).hexdigest()
