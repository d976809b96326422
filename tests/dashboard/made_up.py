"""A server for a made-up cluster, with the users user1 to user12, of whom user1 is a manager.

Authentication, routes, dispatcher, scheduler and database are the real ones. The nodes are made up, and no
task on them ends by itself.
To look at it: python -m tests.dashboard.made_up NODES JOBS
"""

import asyncio
import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import combinations, cycle
from pathlib import Path

from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.config.server import Config
from gpuyard.batch.service import Submission
from gpuyard.batch.storage.database import Database
from gpuyard.client.connection import Connection
from gpuyard.common.garbage import collect_rarely
from gpuyard.jobs.home import Home
from gpuyard.scheduler.nodes import Card, Node, Shape
from gpuyard.server.app import create_app
from gpuyard.server.app_state import AppState
from gpuyard.server.auth import AuthMiddleware
from gpuyard.server.http_servers import HttpServers
from gpuyard.server.listeners import listen_on_tcp
from gpuyard.server.user_resolver import UserResolver
from tests.support.fake_runner import LAUNCH, FakeNodes, FakeRunner, open_dispatcher

PROJECTS = {"language": 3, "vision": 2, "speech": 1}
USERS = {f"user{number}": list(PROJECTS)[(number - 1) // 2 % 3] for number in range(1, 13)}
CONFIG = Config(
    managers=["user1"],
    projects={name: {"shares": shares} for name, shares in PROJECTS.items()},
    users={name: {"uid": 3000 + at, "projects": [USERS[name]]} for at, name in enumerate(USERS)},
)
KINDS = [
    (name, JobOptions(gpus=gpus, model=model, slots=4 * gpus, runtime_s=hours * 3600))
    for name, gpus, model, hours in [
        ("pretrain", 4, "H100", 24),
        ("finetune", 2, "H100", 8),
        ("sweep", 1, "H100", 2),
        ("for-user1", 1, "L40S", 8),
        ("evaluate", 2, "L40S", 1),
    ]
]
FAULT = "it reported Xid 79 (GPU has fallen off the bus); reboot"


class Nodes(FakeNodes):
    """Two in three have eight H100s, and the rest four L40Ss. One in forty has a broken GPU."""

    def __init__(self, count):
        self._by_name, self._began = {}, time.time()
        shapes = {}
        for number in range(1, count + 1):
            pool, model, gpus = ("training", "H100", 8) if number % 3 else ("inference", "L40S", 4)
            broken = 5 if number % 40 == 2 and gpus == 8 else None
            ids = [f"0000:{0x18 + 0x10 * at:02x}:00.0" for at in range(gpus)]
            cards = tuple(
                Card(card, "nvidia", model, memory_mib=81559, problem=FAULT if at == broken else None)
                for at, card in enumerate(ids)
            )
            links = {frozenset(pair): "NV18" if gpus == 8 else "PHB" for pair in combinations(ids, 2)}
            shape = shapes.setdefault(cards, Shape(64, 1 << 20, cards, links))
            name = f"gpu{number:0{max(2, len(str(count)))}}"
            self._by_name[name] = pool, Node(name, shape)
        super().__init__(node for _, node in self._by_name.values())

    def describe(self, name):
        pool, node = self._by_name[name]
        # Most readings change from second to second, as real ones do.
        number, second, cards = int(name[3:]), int(time.time()), node.shape.cards
        loads = {at: 0 if (number * 5 + at) % 13 == 0 else 99 - (number + at * second) % 20 for at in cards}
        return {
            "pool": pool,
            "gpus": [
                {"id": card.id, "utilization": loads[at]} for at, card in cards.items() if not card.problem
            ],
            "links": [{"between": sorted(pair), "type": link} for pair, link in node.shape.links.items()],
            "history": [
                {"time": self._began, "gpu": card.id, "text": FAULT}
                for card in cards.values()
                if card.problem
            ],
        }


def _past_usage(path, draw):
    hour = int(time.time() // 3600)
    rows = [
        (hour - 24 * day, user, project, "all.q", 3, gpu_s := draw.uniform(0, weight) * 36000, gpu_s * 4)
        for day in range(1, 30)
        for (user, project), weight in zip(USERS.items(), (5, 3, 9, 3, 1, 2) * 2, strict=True)
    ]
    with closing(Database(path)) as database, database.transaction():
        database.execute_many("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


async def _serve(folder, nodes, jobs):
    home, draw = Home(Path(folder)), random.Random(3)
    home.is_shared = True
    _past_usage(home.database, draw)
    async with open_dispatcher(home.database, FakeRunner(Nodes(nodes)), CONFIG) as dispatcher:
        await _fill_and_serve(
            AppState(dispatcher, home, "made up", sys.exit), UserResolver(dispatcher), jobs, draw
        )


async def _fill_and_serve(service, directory, jobs, draw):
    batch = max(1, jobs // 18)
    for at, user in zip(range(0, jobs, batch), cycle(USERS)):
        kinds = draw.choices(KINDS, (4, 3, 3, 1, 1), k=min(batch, jobs - at))
        submissions = [
            Submission(f"{name}-{n}", asked, LAUNCH) for n, (name, asked) in enumerate(kinds, at + 1)
        ]
        await service.service_for(directory.find(user)).submit(submissions)
    gc.freeze()
    collect_rarely()
    listener = listen_on_tcp("127.0.0.1", 0, has_tls=False)
    tokens = {user: service.tokens.create(user, "test")["token"] for user in USERS}
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}", "tokens": tokens}), flush=True)
    await HttpServers(AuthMiddleware(create_app(service), service, directory), {listener: None}).serve()


class MadeUpCluster:
    def __init__(self, nodes, jobs):
        self._folder = tempfile.TemporaryDirectory()
        command = [sys.executable, "-m", __spec__.name, str(nodes), str(jobs), self._folder.name]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])
        started = json.loads(self._process.stdout.readline())
        self.url, self.tokens = started["url"], started["tokens"]

    def client(self, user):
        return Connection(Home(Path(self._folder.name)), url=self.url, token=self.tokens[user])

    def link(self, user):
        return self.client(user).request("POST", "/v1/logins", {"url": self.url})["link"]

    def close(self):
        with self._process:
            self._process.kill()
        self._folder.cleanup()


if __name__ == "__main__":
    if sys.argv[3:]:
        asyncio.run(_serve(sys.argv[3], *map(int, sys.argv[1:3])))
    else:
        cluster = MadeUpCluster(*sys.argv[1:])
        try:
            input(f"{cluster.link('user1')}\nEnter ends it. ")
        finally:
            cluster.close()
