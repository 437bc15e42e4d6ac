"""Chooses how a served model is kept: in a file, or under a URL's prefix."""

import os
from typing import TypeAlias

from .._base import checks
from .parameter_server import ParameterServer, checkpointer_of, coordinator_of
from .storage.bucket import keeper as bucket
from .storage.bucket.layout import is_written
from .storage.bucket.store import is_url
from .storage.checkpoint import resolve
from .storage.schedule import Schedule

Keeper: TypeAlias = Schedule | bucket.BucketKeeper


def is_saved(checkpoint: str) -> bool:
    """Whether there is something to resume from."""
    return is_written(checkpoint) if is_url(checkpoint) else os.path.exists(checkpoint)


def check_options(
    checkpoint: object, journal: bool | None, standby: bool = False, takeover_after: object = None
) -> None:
    """Raises unless the options go with this kind of checkpoint."""
    if is_url(checkpoint):
        if journal is False:
            raise ValueError(
                "a checkpoint at a URL always has its journal, by which one server holds it; leave "
                "out journal=False, or give a file"
            )
        if takeover_after is not None:
            checks.number("takeover_after", takeover_after, above=0, at_most=86400)
    elif standby or takeover_after is not None:
        raise ValueError(
            f"{'standby=True' if standby else 'takeover_after'} needs checkpoint= to be a URL that "
            "both servers reach, such as s3://bucket/job or file:///mnt/shared/job"
        )


def keeper_for(
    server: ParameterServer,
    checkpoint: str | os.PathLike[str],
    every: int | None,
    journal: bool | None,
    *,
    standby: bool = False,
    takeover_after: float | None = None,
    adjust: bucket.Adjust | None = None,
    first: int = 1,
    unasked: bool = False,
) -> Keeper:
    """For options that `check_options` has passed. The two classes explain the rest."""
    owners = coordinator_of(server), checkpointer_of(server)
    if not is_url(checkpoint):
        path = resolve(checkpoint)
        return Schedule(*owners, path, every, first=first, journal=journal, unasked=unasked)
    patience = float(takeover_after or bucket.TAKEOVER_SECONDS)
    return bucket.BucketKeeper(
        *owners, str(checkpoint), every, standby=standby, takeover_after=patience, adjust=adjust
    )
