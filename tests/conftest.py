"""Fixtures for every suite."""

import gc
import os
from contextlib import ExitStack

import pytest

from tests.support.programs import search_path
from tests.support.stack import Stack


def pytest_collection_finish():
    """Every framework is loaded by now, and going over them again and again would slow all tests."""
    gc.freeze()


def pytest_configure():
    os.environ["PATH"] = search_path()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # A developer's own settings could point a test at a real cluster.
    for name in [name for name in os.environ if name.startswith(("CELLQ_", "OTEL_"))]:
        del os.environ[name]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """One `cellq up` that all tests share. It has no API keys; use cell ids of your own."""
    with Stack(tmp_path_factory.mktemp("stack") / "data") as running:
        yield running


@pytest.fixture
def new_stack(tmp_path_factory):
    """`new_stack(workers=1, CELLQ_NAME="value")` starts a `cellq up` for this test alone."""
    with ExitStack() as stacks:

        def start(workers=1, **settings):
            return stacks.enter_context(Stack(tmp_path_factory.mktemp("stack") / "data", workers, **settings))

        yield start
