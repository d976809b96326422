"""What the routes share, and the dependencies through which they get it."""

import logging
from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Path, Query, Request

from gpuyard.batch.account_service import AccountService
from gpuyard.batch.caller import Caller, LoggedReads
from gpuyard.batch.commands import CommandService
from gpuyard.batch.config.server import load_config
from gpuyard.batch.config.users import User, with_accounts
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.folders import JobFolders
from gpuyard.batch.node_service import NodeService
from gpuyard.batch.repairs import RepairCoordinator
from gpuyard.batch.service import JobService
from gpuyard.batch.steps import StepService
from gpuyard.batch.streams import JobStreams
from gpuyard.batch.views.accounting import AccountingQueries
from gpuyard.batch.views.forecast import Forecast
from gpuyard.batch.views.job_pages import JobPages
from gpuyard.batch.views.jobs import JobQueries
from gpuyard.batch.views.metrics import QueueMetrics
from gpuyard.batch.views.node_pages import NodePages
from gpuyard.batch.views.nodes import NodeQueries
from gpuyard.batch.views.output import OutputQueries
from gpuyard.batch.views.repairs import RepairQueries
from gpuyard.batch.views.screens import ScreenQueries
from gpuyard.batch.views.slurm_jobs import SlurmQueries
from gpuyard.batch.views.slurm_site import site
from gpuyard.batch.views.stats import StatsQueries
from gpuyard.batch.views.tasks import TaskQueries
from gpuyard.batch.views.usage import Period, UsageQueries
from gpuyard.batch.window_service import WindowService
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.jobs.home import Home
from gpuyard.server.dashboard.logins import Logins

log = logging.getLogger(__name__)

MAX_NUMBER = 2**62


class AppState:
    """Routes give commands through a `JobService` and read through the queries."""

    def __init__(
        self, dispatcher: Dispatcher, home: Home, snapshot: str | None, stop: Callable[[], None]
    ) -> None:
        self._dispatcher, self.home, self.snapshot, self.stop = dispatcher, home, snapshot, stop
        self.engine, self.feed = dispatcher.runner.capabilities.engine, dispatcher.feed
        self.tokens, self.logins = dispatcher.store.tokens, Logins()
        self._forecast, self.nodes = Forecast(dispatcher), NodeQueries(dispatcher)
        self.accounting, self.output = AccountingQueries(dispatcher), OutputQueries(dispatcher, home)
        self.node_pages = NodePages(dispatcher, self.nodes)
        self.streams = JobStreams(dispatcher, home)
        self.accounts = AccountService(dispatcher, home.is_shared)
        self.folders = JobFolders(dispatcher, home)
        self.commands = CommandService(dispatcher)
        self.steps = StepService(dispatcher, home.path / "steps")
        self.usage, self.tasks = UsageQueries(dispatcher), TaskQueries(dispatcher)
        self.stats = StatsQueries(dispatcher)
        self.screens = ScreenQueries(dispatcher, self.output, home)
        self._logged_reads = LoggedReads()
        self.repairs = RepairCoordinator(dispatcher)
        self.repair_queries = RepairQueries(dispatcher, self.repairs)
        self.metrics = QueueMetrics(dispatcher, self.repair_queries)

    def service_for(self, user: User) -> JobService:
        return JobService(
            self._dispatcher, Caller(user, self._dispatcher.config.managers, self._logged_reads)
        )

    def node_service_for(self, caller: Caller) -> NodeService:
        return NodeService(self._dispatcher, caller)

    def window_service_for(self, caller: Caller) -> WindowService:
        return WindowService(self._dispatcher, caller)

    def queries_for(self, caller: Caller) -> JobQueries:
        return JobQueries(self._dispatcher, self._forecast, caller)

    def slurm_queries_for(self, caller: Caller) -> SlurmQueries:
        return SlurmQueries(self._dispatcher, self._forecast, caller)

    def slurm_site_for(self, caller: Caller) -> Json:
        return site(self._dispatcher, self.nodes, caller)

    def pages_for(self, caller: Caller) -> JobPages:
        return JobPages(self._dispatcher, self.queries_for(caller))

    @property
    def problem(self) -> str | None:
        return self._dispatcher.problem

    async def reload(self) -> None:
        try:
            config = load_config(self.home.config)
        except GpuyardError as error:
            raise GpuyardError(f"{error}; the settings are unchanged") from error
        await self._dispatcher.reconfigure(with_accounts(config, self._dispatcher.store.accounts.all()))
        log.info("reloaded %s", self.home.config)


async def _app_state(request: Request) -> AppState:
    state: AppState = request.app.state.shared
    return state


async def _service(request: Request) -> JobService:
    return (await _app_state(request)).service_for(request.state.user)


async def _caller(request: Request) -> Caller:
    return (await _service(request)).caller


async def _queries(request: Request) -> JobQueries:
    return (await _app_state(request)).queries_for(await _caller(request))


async def _node_service(request: Request) -> NodeService:
    return (await _app_state(request)).node_service_for(await _caller(request))


NodeServiceDep = Annotated[NodeService, Depends(_node_service)]
QueriesDep = Annotated[JobQueries, Depends(_queries)]
AppStateDep = Annotated[AppState, Depends(_app_state)]
ServiceDep = Annotated[JobService, Depends(_service)]
CallerDep = Annotated[Caller, Depends(_caller)]
Id = Annotated[int, Path(ge=0, le=MAX_NUMBER)]
Wait = Annotated[float, Query(ge=0, le=60)]
Time = Annotated[float | None, Query(ge=0, le=2**40, description="Seconds since 1970.")]


async def _period(
    days: Annotated[float, Query(gt=0, le=100_000, description="Without `since`, the period's length.")] = 30,
    since: Time = None,
    until: Time = None,
) -> Period:
    return Period.of(days, since, until)


PeriodDep = Annotated[Period, Depends(_period)]
