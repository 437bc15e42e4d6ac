"""How the ranks of a training job stay in step, whatever goes wrong on one of them.

Work that could fail on one rank alone is followed by a roll call: one small message from each rank
to all, which says what it is doing and whether that failed. So every rank raises or none does, and
all may go on. A rank in `join()` answers the others' roll calls until they have joined too.
"""

from collections.abc import Callable
from types import TracebackType
from typing import Self

import msgspec

from .._base.wording import printable
from .._collective import Communicator
from .._protocol.messages import Failure
from ..errors import TensorMismatchError

_JOIN = "join()"


class _Answer(msgspec.Struct, array_like=True):
    topic: str
    everyone: bool
    note: bytes = b""
    failure: Failure | None = None


_decoder = msgspec.msgpack.Decoder(_Answer)


class RollCall:
    """A `with` block whose exception on any rank is raised on all but those in `join()`.

    Set `note` inside the block. After it, even if it raised, `notes` has those of the ranks that
    took part, in order. With `everyone`, it is an error for a rank to be in `join()`.
    """

    __slots__ = ("_communicator", "_everyone", "_topic", "note", "notes")

    def __init__(self, communicator: Communicator, topic: str, *, everyone: bool = False) -> None:
        self._communicator = communicator
        self._topic = topic
        self._everyone = everyone
        self.note = b""
        self.notes: dict[int, bytes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        communicator = self._communicator
        if error is not None and (not isinstance(error, Exception) or not communicator.usable):
            communicator.abort(error)
            return
        failure = None if error is None else Failure.of(error)
        answers = _gather(communicator, _Answer(self._topic, self._everyone, self.note, failure))
        self.notes = {rank: a.note for rank, a in enumerate(answers) if a.topic == self._topic}
        if error is not None:
            return
        _check_topics(answers)
        for rank, answer in enumerate(answers):
            if answer.failure is not None:
                answer.failure.message = f"on rank {rank}: {answer.failure.message}"
                raise answer.failure.error()

    def check_unanimous(self) -> None:
        """Raises unless all ranks have the same note, which completes "rank 1 has ..."."""
        for rank, note in self.notes.items():
            if note != self.notes[0]:
                problem = (
                    f"rank {rank} has {note.decode()}, but rank 0 has {self.notes[0].decode()}"
                )
                raise TensorMismatchError(printable(problem))


def wait_for_all(
    communicator: Communicator, steps: int, attend: Callable[[str], None] = lambda topic: None
) -> int | None:
    """Returns once every rank has called it: the rank with the most `steps`, or None if all tie.

    Meanwhile `attend` gets the topic of each roll call that the other ranks pass.
    """
    while True:
        answers = _gather(communicator, _Answer(_JOIN, False, steps.to_bytes(8)))
        busy = [answer for answer in answers if answer.topic != _JOIN]
        if not busy:
            counts = [answer.note for answer in answers]
            return None if min(counts) == max(counts) else counts.index(max(counts))
        _check_topics(answers)
        if all(answer.failure is None for answer in busy):
            attend(busy[0].topic)


def _gather(communicator: Communicator, own: _Answer) -> list[_Answer]:
    messages = communicator.all_gather(msgspec.msgpack.encode(own), call="DistributedOptimizer")
    return [_decoder.decode(message) for message in messages]


def _check_topics(answers: list[_Answer]) -> None:
    first, lead = next((r, a) for r, a in enumerate(answers) if a.topic != _JOIN)
    for rank, answer in enumerate(answers):
        if answer.topic != lead.topic and (lead.everyone or answer.topic != _JOIN):
            problem = f"rank {first} is in {lead.topic}, but rank {rank} is in {answer.topic}"
            raise TensorMismatchError(printable(problem))
