"""Turns a checkpoint, and its journal if it has one, into a server's state. It changes no file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from ..._protocol.settings import Settings
from ...errors import CheckpointError
from ..machine.capture import restore
from ..machine.state import ServerState
from . import checkpoint_file, replay
from .journal import JournalEnd, model_identity, segments_of
from .manifest import Manifest

_ATTEMPTS = 20  # while a running server replaces the files under the reader


class MissingRuleError(CheckpointError, ValueError):
    """A checkpoint of a server with a custom rule was loaded without one."""


class Loaded(NamedTuple):
    """A state, and the files as they were when it was read from them."""

    state: ServerState
    contents: checkpoint_file.Contents
    manifest: Manifest
    segments: dict[int, int]  # the journal's, and their sizes
    journal_end: JournalEnd | None  # None unless a journal was replayed


class _Kind(msgspec.Struct):
    """A server's manifest names none."""

    kind: str | None = None


def load(path: str, adjust: Callable[[Settings], Settings], use_journal: bool) -> Loaded:
    """`adjust` turns the saved settings into those to resume with."""
    for _ in range(_ATTEMPTS - 1):
        contents = checkpoint_file.read(path)
        try:
            return _loaded(path, contents, adjust, use_journal)
        except CheckpointError:
            if checkpoint_file.peek(path).checksum == contents.checksum:
                raise
    return _loaded(path, checkpoint_file.read(path), adjust, use_journal)


def _loaded(
    path: str,
    contents: checkpoint_file.Contents,
    adjust: Callable[[Settings], Settings],
    use_journal: bool,
) -> Loaded:
    manifest, segments = decoded(path, contents.manifest), segments_of(path)
    with damage_refused(path):
        saved, arrays = manifest.capture(), manifest.in_order(contents.arrays)
        saved_settings = Settings.from_plain(saved.settings)
    link, end = manifest.journal, None
    if use_journal and link is not None and (link.required or link.segment in segments):
        state, end = replay.replayed(path, saved, arrays, link, segments)
        if (settings := adjusted(path, state.settings, adjust)) != state.settings:
            state = replay.with_settings(state, settings)
            end = end._replace(model=model_identity(state))
    else:
        settings = adjusted(path, saved_settings, adjust)
        # If the caller has changed the settings, they are the likelier cause of a misfit.
        with damage_refused(path) if settings == saved_settings else contextlib.nullcontext():
            state = restore(saved, arrays, settings)
    return Loaded(state, contents, manifest, segments, end)


def adjusted(path: str, saved: Settings, adjust: Callable[[Settings], Settings]) -> Settings:
    settings = adjust(saved)
    if settings.averaging.kind == "custom" and settings.averaging.rule is None:
        raise MissingRuleError(
            f"cannot load checkpoint {path!r}: its server had a custom rule, which is not saved; "
            "give it again, as strategy=gp.AveragingStrategy.custom(rule), or choose another "
            "strategy"
        )
    return settings


def decoded(path: str, text: str) -> Manifest:
    """The manifest of the checkpoint at `path`, from its text."""
    if is_elastic_jobs(path, text):
        raise checkpoint_file.unreadable(
            path,
            "it is an elastic job's, not a server's; resume it with gp.Elastic(checkpoint=...), "
            "or take its model with `gradpool export`",
        )
    with damage_refused(path):
        return msgspec.json.decode(text, type=Manifest)


def non_finite_in(path: str) -> set[str]:
    """The arrays of the checkpoint at `path` that have overflowed."""
    arrays, text, _ = checkpoint_file.read(path)
    return decoded(path, text).non_finite(arrays)


def is_elastic_jobs(path: str, text: str) -> bool:
    """Whether `text` is the manifest of an elastic job, whose file has the same container."""
    with damage_refused(path):
        return msgspec.json.decode(text, type=_Kind).kind == "elastic job"


@contextlib.contextmanager
def damage_refused(path: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"its manifest is damaged, or needs a newer gradpool: {error}"
        raise checkpoint_file.unreadable(path, reason) from error
