"""What a run really called, to hold against the gateway's route table."""

import re
from collections import deque

from cellq.transports.call import HttpRequest
from cellq.transports.direct import DirectTransport
from cellq.transports.http import GatewayTransport
from cellq_gateway.routing import Router, route_table
from tests.model.cluster import MEMORY_PREFIX

# A direct client has no gateway, and so none of these.
_GATEWAY_ONLY = {
    *("get_console", "get_console_file", "get_health", "get_readiness", "get_metrics", "get_openapi"),
    *("get_identity", "get_cluster", "issue_token", "open_socket", "embed_texts"),
    *("get_memory_health", "open_session", "get_session", "revoke_session"),
    # Other spellings of `get_memory_branch_by_name` and `stage_memory`.
    *("get_memory_branch", "stage_typed_memory"),
}
_SERVED = re.compile(r'^cellq_requests_total\{method="(\w+)",route="(.+)",status="[123]\d\d"\}', re.MULTILINE)


class Traffic:
    """A route counts once it has answered with no refusal. `recent` has the last steps and calls."""

    def __init__(self, monkeypatch):
        self.recent = deque(maxlen=80)
        self._router, self._served, self._direct = Router(route_table()), set(), set()
        for transport in (GatewayTransport, DirectTransport):
            monkeypatch.setattr(transport, "run", self._watch_calls(transport.run))
        for name in ("export", "follow"):
            monkeypatch.setattr(DirectTransport, name, self._watch_pieces(getattr(DirectTransport, name)))

    def _watch_calls(self, run):
        async def watched(transport, call):
            self.recent.append(call)
            result = await run(transport, call)
            if isinstance(transport, DirectTransport):
                self._direct.add(self._name_of(call.request))
            return result

        return watched

    def _watch_pieces(self, read):
        async def watched(transport, cell, what, *more):
            pieces = read(transport, cell, what, *more)
            try:
                async for piece in pieces:
                    self._direct.add("stream_events" if more else what.operation.name)
                    yield piece
            finally:
                await pieces.aclose()

        return watched

    def _name_of(self, request):
        if isinstance(request, HttpRequest):
            return self._router.find(request.path.encode())[0][request.method].name
        return request.operation.name

    def count_served(self, cluster):
        """Take the gateway's own count, which ends with the gateway."""
        self._served.update(_SERVED.findall(cluster.get_as_operator("/metrics").text))

    def uncalled(self, routes):
        over_http = [f"{r.method} {r.path}" for r in routes if (r.method, r.path) not in self._served]
        names = {route.name for route in routes if not route.path.startswith(MEMORY_PREFIX)}
        return over_http + [f"{name}, direct" for name in sorted(names - _GATEWAY_ONLY - self._direct)]

    def describe(self):
        return "\n".join(each if isinstance(each, str) else _describe(each) for each in list(self.recent))


def _describe(call):
    asked = call.request
    shown = (
        (asked.method, asked.path, asked.query, asked.body)
        if isinstance(asked, HttpRequest)
        else (call.cell, asked)
    )
    text = re.sub(r"(.)\1{20,}", r"\1\1\1...", ascii(shown))
    return f"    {text[1:-1][:300]}{' (fenced)' if call.fence else ''}"
