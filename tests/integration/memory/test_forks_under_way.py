"""What is erased between the reading of a fork's seed and its arrival is not on the new branch."""

import asyncio
from uuid import uuid4

import pytest

from cellq import Client, Unavailable
from cellq_core.api.memory.commands import ForkBranch
from cellq_core.memory.branches import Branches
from cellq_core.redis.sender import Sender
from cellq_worker.jobs.summaries import file_summary


def test_a_deleted_user_and_a_deleted_cells_summary_stay_off_the_branch(stack):
    workspace = uuid4().hex

    class Interrupted(Sender):
        async def send(self, workspace, cell, op, *rest, **options):
            if isinstance(op, ForkBranch):
                await asyncio.to_thread(client.delete_caller, "ada")
                await asyncio.to_thread(job.delete, now=True)
                with pytest.raises(Unavailable, match="being forked"):
                    await file_summary(self, workspace, job.id)
            return await super().send(workspace, cell, op, *rest, **options)

    async def fork():
        async with Interrupted(stack.redis_url) as sender:
            await file_summary(sender, workspace, job.id)
            await Branches(sender, workspace).create("late", "", None)
            await file_summary(sender, workspace, job.id)

    with Client(stack.redis_url, workspace=workspace) as client:
        memory, job = client.memory(), client.create()
        job.close("success", "a summary")
        for caller in "ada", "bob":
            memory.remember(f"of {caller}", caller_id=caller)
        asyncio.run(fork())
        assert [each.content for each in memory.on("late").memories(caller_id="*")] == ["of bob"]
