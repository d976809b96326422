"""The users whom an administrator has admitted, and their invitations."""

import hashlib
import json
import secrets
import time

from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.tokens import Tokens
from gpuyard.common.json_types import Json

INVITATION_S = 3 * 24 * 3600
# An invitation is a row of `token`, whose hash no token can have.
_INVITATION = "invitation:"


class Accounts:
    def __init__(self, database: Database, tokens: Tokens) -> None:
        self._execute, self._tokens = database.execute, tokens

    def all(self) -> dict[str, Json]:
        rows = self._execute("SELECT name, settings FROM account ORDER BY name")
        return {row[0]: json.loads(row[1]) for row in rows}

    def save(self, name: str, settings: Json) -> None:
        self._execute(
            "INSERT INTO account (name, settings) VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET settings = excluded.settings",
            name,
            json.dumps(settings),
        )

    def invite(self, name: str) -> str:
        """Return a new code, which replaces any that the user has not used."""
        self._execute('DELETE FROM token WHERE "user" = ? AND hash LIKE ?', name, f"{_INVITATION}%")
        code, row = secrets.token_urlsafe(24), self._tokens.create(name, "invitation")["id"]
        self._execute("UPDATE token SET hash = ? WHERE id = ?", _hash(code.encode()), row)
        return code

    def invited_user(self, code: bytes) -> str | None:
        statement = 'SELECT "user" FROM token WHERE hash = ? AND created_at > ?'
        return next(
            (row[0] for row in self._execute(statement, _hash(code), time.time() - INVITATION_S)), None
        )

    def redeem(self, code: bytes) -> str | None:
        """Trade a code for a token."""
        if not (name := self.invited_user(code)):
            return None
        self._execute("DELETE FROM token WHERE hash = ?", _hash(code))
        return str(self._tokens.create(name, "login")["token"])

    def access(self, name: str) -> Json:
        """How many tokens the user has, and whether an invitation is open."""
        rows = self._execute('SELECT hash, created_at FROM token WHERE "user" = ?', name)
        invitations = [row[1] for row in rows if row[0].startswith(_INVITATION)]
        is_invited = any(each > time.time() - INVITATION_S for each in invitations)
        return {"logins": len(rows) - len(invitations), "invited": is_invited}

    def revoke_token(self, token: bytes) -> None:
        self._execute("DELETE FROM token WHERE hash = ?", hashlib.sha256(token).hexdigest())

    def revoke_user(self, name: str) -> None:
        self._execute('DELETE FROM token WHERE "user" = ?', name)


def _hash(code: bytes) -> str:
    return _INVITATION + hashlib.sha256(code).hexdigest()
