"""Running a request of several commands on a bare sender."""

from cellq_core.api.base import Asked


async def run_steps(sender, cell, request):
    return b"".join([piece async for piece in request.run(Asked(sender, "w", cell, None))])
