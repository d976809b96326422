"""`AccountService`: admits users to a shared server, and takes their access away."""

import logging
import os
from contextlib import suppress
from itertools import count

from gpuyard.batch.caller import Caller
from gpuyard.batch.config.kubernetes import UserConfig
from gpuyard.batch.config.users import Account, User, accounts_of, find_user, with_accounts
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.common.errors import ForbiddenError, NotFoundError, RefusedError
from gpuyard.common.json_types import Json

log = logging.getLogger(__name__)

# Above what useradd hands out, and below its subordinate ids.
_FIRST_NEW_UID = 70_000
# Not in /home, which may be shared, and would then lack the folder.
_NEW_HOMES = "/var/home"


class AccountService:
    def __init__(self, dispatcher: Dispatcher, is_shared: bool) -> None:
        self._dispatcher, self._stored, self._is_shared = dispatcher, dispatcher.store.accounts, is_shared
        self.invited_user = self._stored.invited_user

    async def admit(
        self, caller: Caller, name: str, identity: UserConfig, is_administrator: bool | None
    ) -> Json:
        """Make or change an account, and return it with the code of a new invitation."""
        self._authorize(caller)

        def store() -> str:
            account = self._account_for(name, identity)
            if is_administrator is not None:
                account = account.model_copy(update={"administrator": is_administrator})
            self._stored.save(name, account.model_dump(exclude_defaults=True))
            return self._stored.invite(name)

        code = await self._dispatcher.execute(store)
        await self._use_accounts()
        log.info("administrator %s: admit %s", caller.name, name)
        return {**self._describe(name), "code": code}

    def _account_for(self, name: str, identity: UserConfig) -> Account:
        # Two admissions can share a step, so the dispatcher's settings may lack the first.
        config = with_accounts(self._dispatcher.config, self._stored.all())
        old, known = accounts_of(config).get(name, Account()), None
        with suppress(ForbiddenError):
            known = find_user(name, config)
        uids = {
            user: each.uid for user, each in (*accounts_of(config).items(), *config.users.items()) if each.uid
        }
        if identity.uid is None:
            if known:
                return old
            free = next(uid for uid in count(_FIRST_NEW_UID) if uid not in uids.values())
            identity = UserConfig(uid=free, home=f"{_NEW_HOMES}/{name}")
        if known and known.uid != identity.uid:
            if name in config.users and config.users[name].uid is not None:
                raise RefusedError(f"[users.{name}] gives {name} the uid {known.uid}; change it there")
            if any(job.owner == name for job in self._dispatcher.state.jobs.values()):
                raise RefusedError(f"{name} has jobs under the uid {known.uid}; let them end first")
        if other := next((user for user, uid in uids.items() if uid == identity.uid and user != name), None):
            raise RefusedError(f"{other} has the uid {identity.uid}; give {name} another with --uid")
        if identity.uid == os.geteuid() and not (known and known.uid == identity.uid):
            raise RefusedError(f"the server itself runs with the uid {identity.uid}; give another with --uid")
        return Account(**identity.model_dump(), administrator=old.administrator)

    async def join(self, code: bytes) -> str:
        if not (token := await self._dispatcher.execute(lambda: self._stored.redeem(code))):
            raise ForbiddenError("this invitation has just been used; ask for a new one")
        return token

    async def log_out(self, token: bytes) -> None:
        await self._dispatcher.execute(lambda: self._stored.revoke_token(token))

    async def revoke(self, caller: Caller, name: str) -> Json:
        """End all of a user's tokens. The account stays, since jobs and files still have its uid."""
        self._authorize(caller)
        if not (account := accounts_of(self._dispatcher.config).get(name)):
            raise NotFoundError(f"{name} has not been admitted; see `gpuyard users`")

        def store() -> None:
            self._stored.revoke_user(name)
            self._stored.save(name, account.model_dump(exclude_defaults=True, exclude={"administrator"}))

        await self._dispatcher.execute(store)
        await self._use_accounts()
        log.info("administrator %s: revoke %s", caller.name, name)
        return {"jobs": sum(job.owner == name for job in self._dispatcher.state.jobs.values())}

    def describe_all(self, caller: Caller) -> list[Json]:
        self._authorize(caller)
        return [self._describe(name) for name in accounts_of(self._dispatcher.config)]

    def _describe(self, name: str) -> Json:
        config = self._dispatcher.config
        user: User | None = None
        with suppress(ForbiddenError):
            user = find_user(name, config)
        return {
            "name": name,
            "uid": user and user.uid,
            "administrator": accounts_of(config)[name].administrator,
            **self._stored.access(name),
        }

    async def _use_accounts(self) -> None:
        await self._dispatcher.reconfigure(with_accounts(self._dispatcher.config, self._stored.all()))

    def _authorize(self, caller: Caller) -> None:
        if not self._is_shared:
            raise RefusedError("a private server has only its owner; use a cluster, or the system service")
        # Whoever admits can act as anyone, which is more than a manager may.
        if not caller.user.may_admit:
            raise ForbiddenError(f"only an administrator may manage users, and {caller.name} is none")
