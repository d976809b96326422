"""`WindowService`: making, listing and ending advance reservations."""

import time
from collections.abc import Sequence
from dataclasses import replace

from gpuyard.batch.caller import Caller
from gpuyard.batch.config.users import find_user
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.selection import select_nodes
from gpuyard.batch.state.events import WindowSet
from gpuyard.batch.views.windows import describe_window
from gpuyard.common.errors import ForbiddenError, NotFoundError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import nearest
from gpuyard.scheduler.windows import Window

MOST_WINDOWS = 200


class WindowService:
    def __init__(self, dispatcher: Dispatcher, caller: Caller) -> None:
        self._dispatcher, self._caller = dispatcher, caller

    async def reserve(
        self,
        words: Sequence[str],
        start: float | None,
        duration_s: float,
        users: Sequence[str],
        projects: Sequence[str],
        reason: str,
    ) -> Json:
        """Running jobs go on. The answer names those that may still run in the window."""
        dispatcher = self._dispatcher
        self._caller.require_manager(f"reserve {' '.join(words)}")
        self._check_names(users, projects)
        known = [*(node.name for node in dispatcher.state.cluster.hosts), *dispatcher.state.nodes.drained()]
        nodes = frozenset(select_nodes(known, dispatcher.config, words))
        start = time.time() if start is None else start
        span, guests = (start, start + duration_s), (frozenset(users), frozenset(projects))
        wanted = Window(0, nodes, *span, *guests, reason, self._caller.name)
        if wanted.end <= time.time():
            raise RefusedError("that time has passed; give a later start")
        return describe_window(await dispatcher.execute(lambda: self._add(wanted)), dispatcher.state.cluster)

    async def end(self, window_id: int) -> Json:
        dispatcher = self._dispatcher
        self._caller.require_manager(f"end reservation {window_id}")

        def end_now() -> Window:
            window, now = dispatcher.state.cluster.windows.get(window_id), time.time()
            if not window or window.end <= now:
                raise NotFoundError(f"there is no reservation {window_id}; see `gpuyard reservations`")
            dispatcher.apply(WindowSet(replace(window, end=0)))
            return window

        return describe_window(await dispatcher.execute(end_now), dispatcher.state.cluster)

    def _check_names(self, users: Sequence[str], projects: Sequence[str]) -> None:
        """A misspelt name would lock out the very people for whom the nodes are kept."""
        config = self._dispatcher.config
        for name in users:
            try:
                find_user(name, config)
            except ForbiddenError:
                raise RefusedError(f"there is no user {name}; check its spelling") from None
        for name in projects:
            if name not in config.projects:
                raise NotFoundError(f"config.toml has no project {name}", nearest(name, config.projects))

    def _add(self, wanted: Window) -> Window:
        windows = self._dispatcher.state.cluster.current_windows(time.time())
        for other in windows:
            # A client repeats its request if the answer is lost.
            if replace(other, id=0) == wanted:
                return other
            shared = other.nodes & wanted.nodes if other.overlaps(wanted.start, wanted.end) else ()
            if shared and not (other.is_for_maintenance or wanted.is_for_maintenance):
                raise RefusedError(f"node {min(shared)} is in {other}; choose other nodes or another time")
        if len(windows) >= MOST_WINDOWS:
            raise RefusedError(f"there are {MOST_WINDOWS} reservations, which is the limit; end one first")
        window = replace(wanted, id=self._dispatcher.store.windows.last_id() + 1)
        self._dispatcher.apply(WindowSet(window))
        return window
