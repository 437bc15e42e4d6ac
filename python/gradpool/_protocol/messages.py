"""The typed messages between a client and a server.

A client sends `Hello`, then one request at a time; each but `Release` gets one reply, or `Failure`.
A request with a `sequence` changes the server, and takes effect once however often it is sent.
Where a message has a payload, it is tensors in the model's order, each padded to 64 bytes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Annotated, Literal, TypeAlias, TypeVar

import msgspec

from .. import errors
from .._base import limits
from .._base.checks import LARGEST_ID, LONGEST_JOB_NAME
from .._base.wording import printable
from .._tensors.changes import CatchUp, HeldMoves, MissingBaseError
from .._tensors.compression import Encoding
from .._tensors.layout import Spec
from .._tensors.row_payload import RowSet
from .._update.state import StateRecord
from .elastic import RankReport
from .pulse import Host, Numbers, Pulse, Seconds
from .settings import PlainSettings
from .stats import ParameterServerStats

SERVICE = "server"
UNACKNOWLEDGED_SECONDS = 30  # after which a TCP connection with data in flight counts as dropped
STANDBY_TICK_SECONDS = 0.5  # between the signs of life that `AwaitServing` gets
MOST_FRAGMENTS = 1 << 16
MOST_LINEAGES = 1024

# Once decoded, a list takes many times its bytes, and a request may keep it through a long wait.
_PER_TENSOR = msgspec.Meta(max_length=limits.TENSORS)

Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_ID)]
Sequence = Annotated[int, msgspec.Meta(ge=1, le=LARGEST_ID)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Identity = Annotated[bytes, msgspec.Meta(max_length=64)]
PushId: TypeAlias = tuple[Identity, Count]  # a client's instance, and a request's sequence number
Kind: TypeAlias = Literal["gradient", "parameter"]  # what a contribution holds
# Whether every shard has got the model, or else whether the client that sends it is still there.
Setup: TypeAlias = Literal["complete", "underway", "abandoned"]
# A contribution's weight, and the total weight of the round that it closed in.
Weights: TypeAlias = tuple[float, float]
Digests: TypeAlias = dict[str, Count]  # of parameters' values, by name
# Random ids, one drawn at each initialisation that a model stems from. They tell jobs apart.
Lineages: TypeAlias = Annotated[list[Count], msgspec.Meta(max_length=MOST_LINEAGES)]


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Shard(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which part of which model a server holds."""

    index: Count
    count: Count
    model: str  # drawn at random by the client that initialised all the shards
    specs: list[Spec]  # of the whole model

    def __post_init__(self) -> None:
        if self.index >= self.count:
            raise ValueError(f"there is no shard {self.index} of {self.count}")


class Turn(msgspec.Struct, frozen=True, array_like=True):
    """Which fragment of the model a DiLoCo push is."""

    plan: Sequence  # a digest of the way the model is cut
    count: Annotated[int, msgspec.Meta(ge=2, le=MOST_FRAGMENTS)]
    fragment: Count
    version: Count  # of the last round that the worker knows of


class SyncNote(msgspec.Struct, frozen=True, array_like=True):
    """What a DiLoCo worker says about its push, and about itself."""

    steps: Count  # its position in the job
    share: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]  # of the node's weight
    weighted: bool  # whether `share` sums the user's weights, or else is a fraction of the steps
    turn: Turn | None  # None if the model is not cut into fragments
    host: Host
    report: Numbers


class JobPosition(msgspec.Struct, frozen=True, array_like=True):
    """How far a worker's model has come. All but the `version` is DiLoCo's, as in `JobStatus`."""

    version: Annotated[int, msgspec.Meta(ge=0, le=LARGEST_ID // 2)]  # with room for more rounds
    steps: Count = 0
    plan: Count = 0
    due: Annotated[int, msgspec.Meta(ge=0, lt=MOST_FRAGMENTS)] = 0
    began: Digests = {}  # as in `Enrolled`

    def is_beyond(self, version: int, steps: int) -> bool:
        """Steps count too, since a job that resumes from a worker's state begins at version 0."""
        return self.version > version or self.steps > steps


# Requests


class Hello(Message):
    """Opens a connection. Sent again, it begins a new session there, as under another id."""

    instance: Identity  # drawn at random by each client
    node: Count | None
    attempt: Count = 0  # counts this client's connections, which can overtake each other
    run: Identity | None = None  # the server's run that this client knew before, if any
    created: int = 0  # by the client's clock
    left: Count | None = None  # if it has left, the last sequence number that it used before
    # From a DiLoCo worker that has yet to download the model: it begins as if it had left, where
    # rounds can spare it, and is told the job's status.
    arriving: bool = False


class AwaitServing(Message):
    """In place of `Hello`: asks a server, which may be a standby, to say when it serves."""


class Describe(Message):
    wait: float | None = None  # seconds to wait for initialisation


class Initialize(Message):
    """The payload is the model."""

    sequence: Sequence
    specs: list[Spec]
    shard: Shard | None = None
    replaces: str | None = None  # the `Shard.model` of an unfinished initialisation


class CompleteSetup(Message):
    """Every shard has the model, so nothing may replace it any more."""


class Pull(Message):
    indices: Annotated[list[Index], _PER_TENSOR] | None
    min_version: Count | None  # None is the version that holds this node's last contribution
    wait: float  # seconds
    encoding: Encoding | None = None
    in_place: bool = False  # a snapshot: worth sharing however small
    inline: bool = False  # not to be leased: the client could not take the last planes
    waited: float = 0.0  # seconds that the same call has waited in earlier requests
    held: HeldMoves | None = None  # what the client has of these tensors, in a pull of changes
    # Of a reply that was cut: its version, how many bytes the client has, and their digest.
    resume: tuple[Count, Count, Identity] | None = None
    # Only these of each tensor, and their int64 ids.
    rows: Annotated[list[tuple[RowSet, bytes]], _PER_TENSOR] | None = None


class Contribute(Message):
    """The payload is the tensors at `indices`, unless they lie in an `arena`."""

    sequence: Sequence
    parameters: bool  # or else gradients
    indices: Annotated[list[Index], _PER_TENSOR] | None
    weight: float | None = None
    base: Count | None = None
    optimizer: bytes | None = None  # OptimizerMap.encoded
    staleness: tuple[Count | None, float] | None = None
    encoding: Encoding | None = None
    pull: Pull | None = None
    # Over a Unix socket: which of the client's two shared regions holds the tensors, whether its
    # descriptor comes with this frame, and whether the copy into it already found them finite.
    arena: Annotated[int, msgspec.Meta(ge=0, le=1)] | None = None
    attach: bool = False
    checked: bool = False
    staleness_exponent: float = 0.0  # 0 leaves the server's
    preview: bool = False  # a pull of the same tensors will follow, so `PreviewPart`s are welcome
    sync: SyncNote | None = None
    # Of tensors other than `indices`; see _tensors/row_payload.py.
    rows: Annotated[list[RowSet], _PER_TENSOR] | None = None
    pulse: Pulse | None = None
    changes: CatchUp | None = None  # what the payload holds instead, in a lossless submission
    padding: bytes = b""  # ignored; see `encode_padded`


class CheckPush(Message):
    """Fails as a `Contribute` would for its kind or its optimizer, and changes nothing."""

    parameters: bool
    indices: Annotated[list[Index], _PER_TENSOR] | None
    optimizer: bytes | None


class NoteRefusal(Message):
    """Counts a contribution that the client itself refused."""


class Force(Message):
    sequence: Sequence


class Membership(Message):
    member: bool  # False leaves; True joins again
    asks_status: bool = False  # for the `JobStatus` afterwards, in place of `Done`


class GetStats(Message):
    pass


class GetHistory(Message):
    """Asks for the samples of the server's statistics that began in the last so many seconds."""

    seconds: Seconds


class GetChanges(Message):
    """Asks which tensors the rounds after version `since` have written."""

    since: Count


class GetJobStatus(Message):
    """Asks how far a DiLoCo job has come."""


class TakeRows(Message):
    """Asks for the next stretch of a DiLoCo job's data. A repeated request only skips some rows."""

    count: Count
    at_least: Count  # where it may begin, if the server has lost its count


class ClaimId(Message):
    """Asks for a node id that no worker has, which is then kept for this one for a while."""

    preferred: int | None = None  # as a worker that resumes asks for the id that it had


class GetWeights(Message):
    """Asks how much this node's last contribution counted, which error feedback needs to know."""


class SkipRound(Message):
    """Lets the open round close without this node, whose push was refused or went astray."""


class GetLastPushes(Message):
    pass


class Realign(Message):
    """Closes the open round if every node it lacks has delivered its push in `pushes`."""

    pushes: dict[Count, PushId]


class GetState(Message):
    pass


class SetState(Message):
    """The payload is the model, then the records' arrays."""

    sequence: Sequence
    records: list[StateRecord]


class HandBack(Message):
    """Offers a restarted server this worker's model, which is the payload."""

    sequence: Sequence
    position: JobPosition
    lineages: Lineages = []


class Enrol(Message):
    """Asks whether a DiLoCo worker fits the job. The first makes a missing quorum "all"."""

    name: Annotated[str, msgspec.Meta(max_length=LONGEST_JOB_NAME)]  # the job's, or empty
    base: Digests  # of the parameters that it does not share
    frozen: Digests = {}  # of the frozen ones that it shares, and so would have overwritten
    began: Digests = {}  # of all that it shares, if it has just initialised the server


class ExpectRanks(Message):
    """A launcher's word on how many ranks its elastic job should begin with."""

    count: Count
    first: bool  # a later word can only lower the number


class Release(Message):
    """Ends leases. Those in `retired` may still be read, by a forked child."""

    leases: list[Count]
    retired: list[Count]


class Goodbye(Message):
    pulse: Pulse | None = None


Request: TypeAlias = (
    Hello
    | Describe
    | Initialize
    | Pull
    | Contribute
    | CheckPush
    | NoteRefusal
    | Force
    | Membership
    | GetStats
    | GetHistory
    | GetChanges
    | GetJobStatus
    | ClaimId
    | TakeRows
    | GetWeights
    | CompleteSetup
    | SkipRound
    | GetLastPushes
    | Realign
    | GetState
    | SetState
    | HandBack
    | Enrol
    | ExpectRanks
    | Release
    | Goodbye
)

# Replies


class Welcome(Message):
    run: Identity  # drawn at random by each server
    settings: PlainSettings
    applied: Count  # the last sequence number of this client that took effect
    version: Count  # by which a client tells that its run has come back from an old copy
    # If the node's last push was compressed and from another client, how many that one made.
    earlier_pushes: Count = 0
    # Of an upload that was cut: its sequence number, and the bytes that a resend may leave out.
    uploaded: tuple[Count, Count] | None = None
    # These save a new client a round trip each. A long description is left out.
    description: "Description | None" = None
    status: "JobStatus | None" = None  # if it is `arriving`


class Serving(Message):
    term: Count | None  # greater for each server that takes over; None is "not yet", and more come
    run: Identity = b""  # as in `Welcome`. A takeover keeps it, so it tells jobs apart


class Description(Message):
    specs: list[Spec] | None  # None before initialisation
    version: Count = 0
    first_version: Count = 0  # where this run began: above 0 if it resumed
    shard: Shard | None = None
    setup: Setup = "complete"  # of a shard
    lineages: Lineages = []
    resumed: bool = False  # whether the model came from a file
    waited: Seconds = 0.0  # as in `Parameters`


class Done(Message):
    effective: bool = True  # False if a model that was offered came too late to change anything
    description: Description | None = None  # after an `Initialize`


class Accepted(Message):
    holding: Count  # the version that holds or will hold the contribution
    closed: bool
    version: Count
    kept: bool = False  # whether the next lossless submission may build on this one


class Lease(msgspec.Struct, array_like=True, gc=False):
    """A version in shared planes, which stays unchanged until it is released."""

    id: Count
    planes: list[Count]
    table: list[Index] | None  # by tensor, a position in `planes`; None if there is only one
    attached: list[Count]  # the planes whose descriptors come with this frame
    forget: bool  # drop every mapping from before


class Parameters(Message):
    """The payload is the tensors asked for, unless there is a `lease`.

    It lacks its start if the client has that already, from `PreviewPart`s or from before a cut.
    """

    version: Count
    lease: Lease | None = None
    weights: Weights | None = None  # as in `Weighed`
    catch_up: CatchUp | None = None  # what the payload holds instead, in a pull of changes
    waited: Seconds = 0.0  # for which the server held the request, until that version came
    written: list[Index] | None = None  # in a DiLoCo sync: `Changes` since the push's base
    padding: bytes = b""  # ignored; see `encode_padded`


class PreviewPart(Message):
    """Comes ahead of a reply. Its payload continues the server's guess at the next version."""


class Acknowledged(Message):
    """Comes ahead of the reply to a DiLoCo sync, as soon as its push is accepted."""

    holding: Count  # as in `Accepted`


class StillWaiting(Message):
    """Comes ahead of a reply, for the client to log, when a wait has become long."""

    reason: str


class AwaitingStore(Message):
    """Comes ahead of a reply, again and again, while an object store holds the server up."""


class NotYet(Message):
    """A wait ran out. Any contribution that came with it was accepted."""

    reason: str
    waited: Seconds = 0.0  # as in `Parameters`


class Stats(Message):
    stats: ParameterServerStats


class RecentHistory(Message):
    now: float  # by the clock of the samples
    samples: list[bytes]  # each an encoded `history.JobSample`, oldest first


class Changes(Message):
    indices: list[Index] | None  # None is every tensor, or that the server cannot tell


class JobStatus(Message):
    version: Count
    steps: Count  # the highest in any closed round
    plan: Count  # as in `Turn`, or 0 for no fragments
    plan_in_use: bool  # by another worker, so that a push with any other is refused
    due: Count  # the next fragment of that plan
    may_step_aside: bool  # whether rounds should go on without this node until it has the model
    id_taken: bool = False  # by another client, so that this one cannot contribute
    workers: Count = 0  # as `ParameterServerStats.active_workers`
    lowest_worker: Count | None = None  # the lowest id that has neither left nor been lost
    awaited: bool = False  # whether the open round has a contribution, and lacks this node's
    awaits_lost: bool = False  # whether it waits for a node that is lost


class Enrolled(Message):
    settings: PlainSettings
    began: Digests  # of the parameters that the job began with, where those are known


class RowsTaken(Message):
    start: Count


class Claimed(Message):
    node: Count


class Weighed(Message):
    weights: Weights | None  # None unless the last contribution was compressed, and has closed


class LastPushes(Message):
    """Each node's last accepted contribution."""

    pushes: dict[Count, PushId]


class SavedState(Message):
    """The payload is the records' arrays."""

    records: list[StateRecord]


class Failure(Message):
    kind: str
    message: str
    worker_ids: list[Count]
    applied: Count = 0  # as in Welcome: a push can be accepted and its wait then fail

    @classmethod
    def of(cls, error: Exception, applied: int = 0) -> "Failure":
        kind = next((c for c in type(error).__mro__ if c in _ERRORS.values()), errors.GradpoolError)
        message = "the server is out of memory" if kind is MemoryError else str(error)
        return cls(kind.__name__, message, getattr(error, "worker_ids", []), applied)

    def error(self) -> Exception:
        kind = _ERRORS.get(self.kind, errors.GradpoolError)
        if kind is errors.WorkerLostError:
            return errors.WorkerLostError(printable(self.message), self.worker_ids)
        return kind(printable(self.message))


Reply: TypeAlias = (
    Welcome
    | Serving
    | Description
    | Done
    | Accepted
    | Parameters
    | PreviewPart
    | Acknowledged
    | StillWaiting
    | AwaitingStore
    | NotYet
    | Stats
    | RecentHistory
    | Changes
    | JobStatus
    | Enrolled
    | Claimed
    | RowsTaken
    | Weighed
    | LastPushes
    | SavedState
    | Failure
)

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *vars(errors).values(),
        MissingBaseError,
        ValueError,
        TypeError,
        MemoryError,
        OSError,
    )
    if isinstance(kind, type) and issubclass(kind, Exception)
}

_M = TypeVar("_M")
_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_replies: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)

encode = msgspec.msgpack.encode


def encode_padded(message: Request | Parameters) -> bytes:
    """Encodes a message that a large payload follows, and makes it a few hundred bytes long.

    The payload starts that far into a page of the kernel's, and large arrays start at most 128
    bytes into theirs. On Zen 3, the kernel copies at a third of its speed when the target lies 1 to
    31 bytes further into its page than the source.
    """
    if isinstance(message, Contribute | Parameters):
        message = msgspec.structs.replace(message, padding=bytes(256))
    return encode(message)


def _decoding(decode: Callable[[bytes], _M]) -> Callable[[bytes], _M]:
    """A decoder that raises ProtocolError for whatever it cannot take."""

    def checked(message: bytes) -> _M:
        try:
            return decode(message)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise errors.ProtocolError(f"malformed message: {printable(str(error))}") from None

    return checked


decode_request = _decoding(_requests.decode)
decode_reply = _decoding(_replies.decode)
# A connection is a client's or an elastic rank's, as its first message shows.
decode_opening: Callable[[bytes], Hello | RankReport | AwaitServing] = _decoding(
    msgspec.msgpack.Decoder(Hello | RankReport | AwaitServing).decode
)
decode_report = _decoding(msgspec.msgpack.Decoder(RankReport).decode)


def pull_of(request: Request) -> Pull | None:
    """The pull that a request is, or carries."""
    pull = request.pull if isinstance(request, Contribute) else request
    return pull if isinstance(pull, Pull) else None


@functools.lru_cache(maxsize=1024)
def tensor_label(kind: Kind, node: int | None) -> str:
    """How errors name a tensor of a contribution, with {} for the tensor's name."""
    return f"{kind} {{}} from worker {node}"
