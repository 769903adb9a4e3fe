"""The console's page and files. They hold no data, so they are public; the page calls the API with a key.

A path is looked up among the files that the package ships, and never reaches the file system.
"""

from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath

from cellq_core.errors import NotFound
from cellq_gateway.call import Call, Response
from cellq_gateway.routing import route

# Not `mimetypes`, whose answers depend on the machine: a browser runs no module of the wrong type.
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With no trusted type to be had, the browser refuses to turn any string into markup.
    b"require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    # The browser asks each time, so that an upgrade never mixes old modules with new.
    (b"cache-control", b"no-cache"),
]


@cache
def _shipped() -> dict[str, tuple[bytes, str]]:
    return {
        file.name: (file.read_bytes(), media_type)
        for file in (files("cellq_gateway") / "console").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }


def _serve(call: Call, name: str) -> Response:
    if name not in _shipped():
        raise NotFound("The console has no such file; its page is at /.")
    body, media_type = _shipped()[name]
    tag = b'"%b"' % sha256(body).hexdigest()[:32].encode()
    status = 304 if tag in call.headers.get(b"if-none-match", b"") else 200
    return Response(body, status, media_type, [*_HEADERS, (b"etag", tag)])


@route("GET", "/", needs="public", documented=False)
async def get_console(call: Call) -> Response:
    """Give the console's page."""
    return _serve(call, "index.html")


@route("GET", "/console/{name}", needs="public", documented=False)
async def get_console_file(call: Call) -> Response:
    """Give one of the console's scripts, styles or images."""
    return _serve(call, call.params["name"])
