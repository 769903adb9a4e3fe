"""The real side: a fleet with keys for two workspaces, and the ways to reach it."""

import asyncio
from contextlib import ExitStack
from functools import cached_property
from itertools import count

import httpx

from cellq import Client, background
from cellq.adapters.langgraph import CellqSaver, CellqStore
from cellq.transports.call import Call
from cellq_core.api.keys import describe_key, new_secret
from cellq_core.cluster import add_key
from cellq_core.identity import new_key
from cellq_core.json import jsontext
from cellq_core.redis.sender import Sender
from tests.model.graphs import build_graphs
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.models import ModelServer
from tests.support.redis_servers import RedisServer

WORKSPACES = "red", "blue"
TRANSPORTS = "http", "direct"
# The memory routes are served under a prefix too, and "prefixed" is HTTP with that.
MEMORY_TRANSPORTS = *TRANSPORTS, "prefixed"
MEMORY_PREFIX = "/api/v1/gateway"
PATIENCE_SECONDS = 90


class Access:
    """One workspace over one transport, as one process of an application has it. It keeps its caches."""

    def __init__(self, cluster, workspace, transport):
        self.transport, self.url, self.key = transport, cluster.fleet.url, cluster.keys[workspace]
        self._closing = ExitStack()
        if transport == "direct":
            self.client = self._connect(cluster.fleet.redis.url, workspace=workspace)
        else:
            self.client = self._connect(self.url, api_key=self.key)
        self._memory_client = self.client
        if transport == "prefixed":
            self._memory_client = self._connect(self.url + MEMORY_PREFIX, api_key=self.key)
        self.http = self._closing.enter_context(
            httpx.Client(
                base_url=self.url,
                headers={"authorization": f"Bearer {self.key}"},
                trust_env=False,
                verify=False,
                timeout=PATIENCE_SECONDS,
            )
        )
        self.saver, self._memories = CellqSaver(self.client), {}

    def _connect(self, url, **options):
        return self._closing.enter_context(Client(url, timeout_seconds=PATIENCE_SECONDS, **options))

    @cached_property
    def graphs(self):
        return build_graphs(self.saver)

    def store(self, caller_id=None):
        return CellqStore(self.client, caller_id=caller_id)

    def memory(self, caller_id, branch="trunk"):
        if caller_id not in self._memories:
            self._memories[caller_id] = self._memory_client.memory(caller_id=caller_id)
        return self._memories[caller_id].on(branch)

    def send(self, cell_id, request):
        """For the few operations that the client has no method for."""
        call = Call(cell_id, request, jsontext.loads, new_key())
        return background.run(self.client._connection.run(call))

    def close(self):
        self._closing.close()


class Cluster:
    def __init__(self, folder, workers):
        self.folder, self._workers, self._numbers = folder, workers, count()
        self.keys = {workspace: new_secret() for workspace in WORKSPACES}
        self.operator_key = new_secret()
        self._running = ExitStack()

    def __enter__(self):
        with ExitStack() as undo:
            self._models = undo.enter_context(ModelServer())
            undo.callback(self.stop)
            self.start(self.new_bucket())
            asyncio.run(self._add_keys())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def new_bucket(self):
        return FileBucket(self.folder / f"bucket-{next(self._numbers)}")

    def start(self, bucket):
        """On this bucket, with an empty Redis."""
        folder = self.folder / f"fleet-{next(self._numbers)}"
        settings = {
            "CELLQ_BOOTSTRAP_KEY": self.operator_key,
            "CELLQ_EMBEDDING_URL": self._models.url,
            "CELLQ_EMBEDDING_MODEL": "toy",
            # The trash keeps a cell for half of this, and so for longer than any run may take.
            "CELLQ_ERASE_SECONDS": 7200,
        }
        redis = self._running.enter_context(RedisServer(folder / "redis"))
        self.fleet = self._running.enter_context(Fleet(folder, redis, bucket, self._workers, **settings))
        self.accesses = {(w, t): Access(self, w, t) for w in WORKSPACES for t in MEMORY_TRANSPORTS}
        for access in self.accesses.values():
            self._running.callback(access.close)

    def stop(self):
        self._running.close()

    async def _add_keys(self):
        async with Sender(self.fleet.redis.url) as sender:
            for workspace, secret in self.keys.items():
                await add_key(sender, describe_key(secret, workspace, "write"))

    def get_as_operator(self, path):
        headers = {"authorization": f"Bearer {self.operator_key}"}
        return self.accesses[WORKSPACES[0], "http"].http.get(path, headers=headers).raise_for_status()

    def forget_model_requests(self):
        self._models.requests.clear()
