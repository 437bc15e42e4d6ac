"""`gradpool watch`: follows a job's servers as an observer, and serves the page."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from ..._base import checks
from ..._client.core import ClientCore
from ..._transport import Address, Credentials
from ..._transport.tokens import derive_token
from .. import access
from ..failures import TerseCommand
from ..stopping import stop_signals
from .follower import ServerFollower


@click.command(cls=TerseCommand, wording=access.CLIENT_WORDING, remedies=access.CLIENT_REMEDIES)
@click.argument("address")
@click.option("--bind", default="127.0.0.1:0", show_default=True, help="Where to serve the page.")
@click.option(
    "--tensorboard",
    metavar="FOLDER",
    type=click.Path(file_okay=False),
    help="Also write the series there, for TensorBoard.",
)
@click.option("--timeout", default=10.0, show_default=True, help="Seconds to wait for an answer.")
@access.client_options
def watch(address: str, bind: str, tensorboard: str | None, timeout: float, **flags: Any) -> None:
    """Serve a live page of the job at ADDRESS, and print its URL.

    The page shows what the workers report, who was there, lost or awaited, and where their time
    goes. It begins with the server's history, and carries on through restarts until Ctrl-C. For
    shards, give all the addresses, joined by commas.

    Anyone who has the URL can read the page, which is not encrypted. From another machine, reach
    it through an SSH tunnel.
    """
    from .web import served

    where, timeout = Address.parse(bind), checks.number("--timeout", timeout, above=0)
    options = {"timeout": timeout, "connect_timeout": timeout, **access.client_credentials(**flags)}
    given = Credentials.of(options["token"], None)
    if given.token and given.claims is None:  # the root, which could do far more than watch
        options["token"] = derive_token(os.fsdecode(given.token))

    with contextlib.ExitStack() as stack:
        followers = []
        for each in map(str.strip, address.split(",")):
            core = ClientCore(each, transport="tcp", **options)
            followers.append(stack.enter_context(contextlib.closing(ServerFollower(each, core))))
        if tensorboard is not None:
            from .tensorboard import EventLog

            log = stack.enter_context(contextlib.closing(EventLog(tensorboard)))
            for shard, follower in enumerate(followers):
                follower.tell = functools.partial(log.write, shard)
        asyncio.run(_watch(served(followers, where), followers))


async def _watch(
    page: contextlib.AbstractAsyncContextManager[str], followers: Sequence[ServerFollower]
) -> None:
    """Returns at a signal to stop, and raises what a follower raises."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(len(followers) + 2))
    for follower in followers:
        follower.poll()
    for number in stop_signals():
        loop.add_signal_handler(number, followers[0].close)
    async with page as url:
        click.echo(url)
        following = [asyncio.create_task(asyncio.to_thread(each.follow)) for each in followers]
        await asyncio.wait(following, return_when=asyncio.FIRST_COMPLETED)
        for follower in followers:
            follower.close()
        await asyncio.gather(*following)
