"""When ranks that average in `backward()` make a mean, make it again, or refuse to.

Each rank keeps its own gradients behind the mean that it shows. A rank that reaches `step()` stays
there, and takes part in each mean that another rank's further `backward()` needs. So the ranks may
make different numbers of passes. All hear the same notes, and so come to the same decision.
"""

import math
from collections.abc import Collection
from typing import Literal, TypeAlias

import msgspec

Call: TypeAlias = Literal["backward", "synchronize", "step", "join"]


class GradientNote(msgspec.Struct, array_like=True):
    """What a rank says of its gradients in a roll call."""

    call: Call  # that it is in
    weight: float
    per_pass: bool  # see RankWeight
    used: float | None  # its weight in the last mean, if there has been one since the last step
    new: bool  # whether it has gradients that no mean includes
    changed: bool  # whether the program has edited or cleared any of that mean
    edited: bool  # the same, other than by clearing, and so beyond what its own gradients can give
    mixed: bool  # whether its own gradients include an earlier mean
    late: bool  # whether the mean came after it had passed the lines that might edit it
    regrouped: bool  # whether the mean was made by an elastic job's earlier ranks
    digest: bytes  # of the gradients that it shows
    gradients: bytes | None = None  # its offer to the averager, if it already expects a mean
    buffers: bytes | None = None  # likewise, in step()
    step: bytes = b""  # whatever else the step has to say


def needs_mean(notes: Collection[GradientNote]) -> bool:
    """Whether a mean is to be made now. Raises if that would undo the program's work."""
    if all(note.call == "join" for note in notes):
        return False
    passing = [note for note in notes if note.call == "backward"]
    again = [note for note in notes if note.used is not None]
    per_pass = any(note.per_pass for note in passing)
    reweighed = not per_pass and not proportional(
        [note.weight for note in again], [note.used or 0.0 for note in again]
    )
    if not (passing or reweighed or len(again) < len(notes) or any(note.new for note in notes)):
        return False

    edited = [note for note in notes if note.edited and not discards_edits(note, notes)]
    if reweighed and (edited or any(note.mixed for note in notes)):
        raise ValueError(
            "a weight was given after the ranks' mean gradient had been edited or added to, so it "
            "cannot be applied; give it earlier, with `with optimizer.weighted(n):` around the "
            "backward pass"
        )
    # If all have edited the mean and go on alike, the edited mean is simply the start of the next.
    if edited and (len(edited) < len(notes) or 0 < len(passing) < len(notes)):
        raise ValueError(
            "one rank has edited the ranks' mean gradient, as by clipping, but another has made a "
            "further backward pass; put every backward() but a step's last inside "
            "`with optimizer.no_sync():`"
        )
    if per_pass and any(note.used is not None and not note.per_pass for note in passing):
        raise ValueError("some ranks call backward() inside optimizer.weighted(), and others not")
    return True


def adds_to_mean(notes: Collection[GradientNote]) -> bool:
    """Whether the new mean is added to the last, which is right when each pass has its weights."""
    return any(note.per_pass and note.call == "backward" for note in notes)


def discards_edits(note: GradientNote, notes: Collection[GradientNote]) -> bool:
    """Whether a rank gives up its edits, to take those that another rank has yet to make.

    A lost rank can leave one survivor in `step()` with the mean, and another in `backward()`.
    """
    return note.regrouped and note.call == "step" and any(n.call == "backward" for n in notes)


def proportional(now: list[float], before: list[float]) -> bool:
    """Whether two sets of the ranks' weights give the same mean."""
    if not (any(now) and any(before)):
        return now == before
    return now == before or all(
        math.isclose(a / max(now), b / max(before), rel_tol=1e-12)
        for a, b in zip(now, before, strict=True)
    )
