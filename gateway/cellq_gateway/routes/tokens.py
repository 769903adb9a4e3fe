"""The route that issues cell tokens."""

import msgspec

from cellq_core.api.cells import IssueToken
from cellq_core.api.shapes import IssuedToken
from cellq_core.api.streams import ReadStream, StreamPage
from cellq_core.errors import CellNotFound
from cellq_core.positions import now_ms, rfc3339
from cellq_gateway import tokens
from cellq_gateway.call import Call
from cellq_gateway.routing import serves

_TOKEN_SECONDS = 3600


@serves(IssueToken)
async def issue_token(call: Call, request: IssueToken) -> IssuedToken:
    request.check()
    incarnation = msgspec.json.decode(await call.read(ReadStream()), type=StreamPage).incarnation
    if not incarnation:
        raise CellNotFound("The cell does not exist; create it before issuing a token for it.")
    expires_ms = now_ms() + 1000 * (request.ttl_seconds or _TOKEN_SECONDS)
    about = call.workspace, call.cell, incarnation, call.caller.key_id
    claims = tokens.ScopedToken(*about, expires_ms, request.scope, request.event_types)
    return IssuedToken(tokens.sign(call.gateway.guard.signing_secret, claims), rfc3339(expires_ms))
