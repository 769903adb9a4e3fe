import asyncio
import inspect
from uuid import uuid4

import pytest

from cellq import AsyncCell, AsyncClient, AsyncStream, Client


class Driven:
    """An async object behind blocking calls, run on a loop of the test's own, so one suite serves both."""

    def __init__(self, target, runner):
        self.target, self.runner = target, runner

    def wrap(self, result):
        if inspect.isawaitable(result):
            result = self.runner.run(result)
        if isinstance(result, AsyncStream):
            self.runner.run(result.__aenter__())
        return Driven(result, self.runner) if isinstance(result, AsyncCell | AsyncStream) else result

    def __getattr__(self, name):
        value = getattr(self.target, name)
        return (lambda *args, **options: self.wrap(value(*args, **options))) if callable(value) else value

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.wrap(anext(self.target))
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["http", "redis"])
def url(request, stack):
    return stack.url if request.param == "http" else stack.redis_url


@pytest.fixture(params=["blocking", "async"])
def client(request, url):
    if request.param == "blocking":
        with Client(url) as client:
            yield client
    else:
        with asyncio.Runner() as runner:
            client = Driven(AsyncClient(url), runner)
            yield client
            client.close()


@pytest.fixture
def name():
    return f"client-{uuid4().hex}"


@pytest.fixture
def cell(client, name):
    return client.cell(name)
