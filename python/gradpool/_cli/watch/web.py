"""The web server: the page's files and the job's samples, all under one random key."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from importlib import resources
from pathlib import Path

import msgspec

from ..._base.extras import needs
from ..._protocol.history import decode_sample
from ..._transport import Address
from .follower import ServerFollower

with needs("watch", "gradpool watch"):
    from aiohttp import web

    _PLOTLY = Path(str(resources.files("plotly")), "package_data", "plotly.min.js")

_PAGE = Path(__file__).with_name("page")
_FILES = {path.name: path for path in (*_PAGE.iterdir(), _PLOTLY)} | {"": _PAGE / "index.html"}
_HEADERS = {
    # Nothing comes from elsewhere, and no text can become a script. Plotly styles inline.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@contextlib.asynccontextmanager
async def served(followers: Sequence[ServerFollower], bind: Address) -> AsyncIterator[str]:
    """Serves the page, and gives its URL."""
    key = secrets.token_urlsafe(24)

    async def answer(request: web.Request) -> web.StreamResponse:
        given, slash, name = request.path[1:].partition("/")
        if not secrets.compare_digest(given.encode(errors="replace"), key.encode()):
            raise web.HTTPForbidden(text="open the URL that gradpool watch printed")
        if not slash:
            raise web.HTTPFound(f"/{key}/")
        if name in _FILES:
            return web.FileResponse(_FILES[name], headers=_HEADERS)
        if name != "samples":
            raise web.HTTPNotFound
        try:
            starts = [*map(float, request.query.getall("since", ["0"] * len(followers)))]
            asked = list(zip(followers, starts, strict=True))
        except ValueError:
            raise web.HTTPBadRequest(text="since= must be a time for each server") from None
        body = await asyncio.to_thread(_samples, asked)
        return web.Response(body=body, content_type="application/json", headers=_HEADERS)

    application = web.Application()
    application.router.add_get("/{path:.*}", answer)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    try:
        family, target = bind.resolve()[0]
        listener = socket.create_server(target, family=family)
        await web.SockSite(runner, listener).start()
        ip, port = listener.getsockname()[:2]
        host = socket.gethostname() if ip in ("0.0.0.0", "::") else ip
        yield f"http://{Address(host, port)}/{key}/"
    finally:
        await runner.cleanup()


def _samples(asked: Sequence[tuple[ServerFollower, float]]) -> bytes:
    servers = [
        {
            "address": follower.address,
            "problem": follower.problem,
            "samples": [*map(decode_sample, follower.history.since(start))],
        }
        for follower, start in asked
    ]
    return msgspec.json.encode({"now": time.time(), "servers": servers})
