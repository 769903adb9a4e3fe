"""The chore that deletes expired documents, a bounded number to a command."""

import msgspec

from cellq_core.api.documents import Expired, ExpireDocuments
from cellq_core.redis.sender import Sender
from cellq_worker.jobs.chores import chore


@chore("expire_documents")
async def expire_documents(sender: Sender, workspace: str, cell: str) -> None:
    while msgspec.json.decode(await sender.send(workspace, cell, ExpireDocuments()), type=Expired).has_more:
        pass
