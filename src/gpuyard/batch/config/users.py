"""The users that send requests and own jobs, from config.toml, from `gpuyard admit` or from the machine."""

import grp
import hashlib
import os
import pwd
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from gpuyard.batch.config.kubernetes import UserConfig
from gpuyard.batch.config.server import Config, Restricted
from gpuyard.batch.state.job import Job
from gpuyard.common.errors import ForbiddenError
from gpuyard.common.json_types import Json

_GUEST = "guest."


class Account(UserConfig):
    """What `gpuyard admit` has stored of a user."""

    administrator: bool = False


class _ConfigWithAccounts(Config):
    accounts: dict[str, Account]


def with_accounts(config: Config, stored: Mapping[str, Json]) -> Config:
    accounts = {name: Account.model_validate(each) for name, each in stored.items()}
    return _ConfigWithAccounts.model_construct(**{**dict(config), "accounts": accounts})


def accounts_of(config: Config) -> Mapping[str, Account]:
    return config.accounts if isinstance(config, _ConfigWithAccounts) else {}


@dataclass(frozen=True)
class User:
    name: str
    uid: int
    gid: int
    home: str
    shell: str
    listed_groups: tuple[tuple[str, int], ...] | None = None
    """Names and gids from config.toml, which stand in for the machine's."""
    projects: tuple[str, ...] = ()
    is_job: bool = False
    """The request comes from one of the user's jobs, which never has a manager's rights."""
    is_administrator: bool = False

    @classmethod
    def find(cls, who: int | str) -> "User":
        try:
            entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
        except KeyError:
            # Containers often run under a uid that has no entry.
            if str(who) == str(os.geteuid()):
                return cls(str(who), os.geteuid(), os.getegid(), os.environ.get("HOME", "/"), "/bin/sh")
            raise ForbiddenError(f"the server's machine has no user {who}; ask for an account") from None
        return cls(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir, entry.pw_shell or "/bin/sh")

    @cached_property
    def named_gids(self) -> tuple[tuple[str, int], ...]:
        return self.listed_groups or tuple(
            (group_name(gid), gid) for gid in os.getgrouplist(self.name, self.gid)
        )

    @property
    def gids(self) -> list[int]:
        return [gid for _, gid in self.named_gids]

    @cached_property
    def groups(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.named_gids)

    def is_in(self, groups: Iterable[str]) -> bool:
        """Whether the user is in one of the groups. An empty list admits everyone."""
        return not groups or not self.groups.isdisjoint(groups)

    def may_use(self, table: Restricted) -> bool:
        if not table.members:
            return self.is_in(table.groups)
        return self.name in table.members or not self.groups.isdisjoint(table.groups)

    @property
    def may_admit(self) -> bool:
        """The user that runs the server is always an administrator."""
        return not self.is_job and (self.is_administrator or self.uid == os.geteuid())

    def is_manager(self, managers: Iterable[str]) -> bool:
        """An administrator is always a manager. In the list, `@name` is a group."""
        if self.is_job:
            return False
        return self.may_admit or any(
            each[1:] in self.groups if each.startswith("@") else each == self.name for each in managers
        )


def find_user(who: int | str, config: Config) -> User:
    """From `[users]`, or else from the user's account, or else from the machine."""
    user = _find_identity(who, config)
    account = accounts_of(config).get(user.name)
    # On a login node, a local user can have the name of an account that is someone else's.
    is_administrator = account and account.administrator and account.uid in (None, user.uid)
    return replace(user, is_administrator=True) if is_administrator else user


def _find_identity(who: int | str, config: Config) -> User:
    if isinstance(who, int):
        who = next((name for name, each in config.users.items() if each.uid == who), who)
    name, entry = str(who), config.users.get(str(who))
    account = accounts_of(config).get(name) if isinstance(who, str) else None
    if account and account.uid is not None and (entry is None or entry.uid is None):
        entry = account.model_copy(update={"projects": entry.projects if entry else ()})
    if entry is None and name.startswith(_GUEST) and config.kubernetes.guest_uid is not None:
        entry = UserConfig(uid=config.kubernetes.guest_uid)
    if entry is None or entry.uid is None:
        user = User.find(who)
        return replace(user, projects=config.users[user.name].projects) if user.name in config.users else user
    gid = entry.uid if entry.gid is None else entry.gid
    groups = entry.groups if gid in entry.groups.values() else {name: gid, **entry.groups}
    home = entry.home or f"/home/{name}"
    return User(name, entry.uid, gid, home, "/bin/sh", tuple(groups.items()), entry.projects)


def owner_of(job: Job, config: Config) -> User:
    uid = job.spec.settings.uid
    if job.owner in config.users or job.owner in accounts_of(config) or job.owner.startswith(_GUEST):
        user = find_user(job.owner, config)
    else:
        user = _account(os.geteuid() if uid == os.geteuid() else job.owner, int(time.monotonic()))
    if user.uid != uid:
        raise ForbiddenError(f"user {job.owner} no longer has uid {uid}")
    return user


@lru_cache(maxsize=256)
def _account(who: int | str, _second: int) -> User:
    """The second is part of the cache's key, so that a changed account is seen soon."""
    return User.find(who)


def name_of_subject(subject: str, config: Config) -> str:
    """The user that a Kubernetes user signs in as. A name that is merely the same proves nothing."""
    for name, entry in config.users.items():
        if subject in entry.subjects:
            return name
    if config.kubernetes.guest_uid is None:
        raise ForbiddenError(
            f"{subject} is not a user here; an administrator adds it to `subjects` in [users]"
        )
    readable = re.sub(r"[^A-Za-z0-9]+", "-", subject.rpartition(":")[2])[:16]
    return f"{_GUEST}{readable}.{hashlib.sha256(subject.encode()).hexdigest()[:16]}"


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
