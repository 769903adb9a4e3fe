from uuid import uuid4

import pytest

from cellq import Client


@pytest.fixture
def client(stack):
    with Client(stack.url) as client:
        yield client


@pytest.fixture
def name():
    return f"cli-{uuid4().hex}"


@pytest.fixture
def cellq(stack):
    """Runs a command that must succeed, and gives what it printed."""

    def run(*args, **options):
        done = stack.cli(*args, **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
