"""The objects under one URL's prefix, in a cloud's store or in a folder."""

import contextlib
import datetime
import logging
import math
import os
import re
import secrets
import shutil
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any, Literal, TypeVar

from ...._base.extras import needs
from ...._base.long_wait import LongWait
from ...._base.wording import printable, quoted
from ....errors import CheckpointError
from .. import files

_log = logging.getLogger("gradpool.checkpoint")

_URL = re.compile(r"([a-z][a-z0-9+]*)://(.*)", re.IGNORECASE | re.DOTALL)
_SCHEMES = ("s3", "gs", "az", "file")
_PATIENCE_SECONDS = 30.0
# A request may be silent this long, and as long again for each `_REQUEST_BYTES` that it sends. That
# is doubled each time it runs out, since the link may just be slow.
_REQUEST_SECONDS, _REQUEST_BYTES = 10.0, 16 << 20
_LONGEST_PAUSE = 0.5
_OUTAGE_SECONDS = 1.0
_DRAFT_SECONDS = 600.0
_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8
_MOST_PARTS = 9000  # S3 takes 10,000

Data = bytes | bytearray | memoryview
_Result = TypeVar("_Result")


def is_url(location: object) -> bool:
    """Whether it is meant as a store's URL. tcp:// and http:// are attempts at an address."""
    match = _URL.fullmatch(location) if isinstance(location, str) else None
    return match is not None and match[1].lower() not in ("tcp", "http")


def checked_url(url: str) -> str:
    """One spelling for each prefix. Raises ValueError unless it is of a known kind."""
    match = _URL.fullmatch(url)
    if match is None or (scheme := match[1].lower()) not in _SCHEMES:
        raise ValueError(
            f"{quoted(url)} is neither a path nor an s3://, gs://, az:// or file:// URL"
        )
    rest = match[2].rstrip("/")
    if scheme == "file" and not rest.startswith("/"):
        raise ValueError(f"{quoted(url)} needs an absolute path, as in file:///mnt/shared/job")
    if scheme != "file" and (
        not re.fullmatch(r"[\w.@-]+(/[^/?#]+)*", rest) or "/../" in rest + "/"
    ):
        raise ValueError(f"malformed URL {quoted(url)}; expected {scheme}://bucket/prefix")
    return f"{scheme}://{rest}"


def local_path(url: str) -> str | None:
    """That of a file:// URL."""
    scheme, _, rest = checked_url(url).partition("://")
    return os.path.realpath(urllib.parse.unquote(rest)) if scheme == "file" else None


class _Hopeless(OSError):
    """A failure that trying again will not cure, unless someone mends its cause."""


class ObjectStore:
    """Every request is tried again until it succeeds, or else raises CheckpointError. Thread-safe.

    At first it gives up after half a minute, and at once on wrong credentials or a missing bucket.
    """

    def __init__(self, url: str) -> None:
        self.url = url = checked_url(url)
        self._store = _Folder(Path(path)) if (path := local_path(url)) else _Cloud(url)
        self.outages = 0  # grows with each failure of a request that has taken a while
        self._asked: dict[int, float] = {}  # when each thread began the request that it is making
        self._persists = False
        self._closed = threading.Event()

    def is_stalled(self) -> bool:
        """Whether a request has been slow or failing for a while."""
        return monotonic() - min(self._asked.copy().values(), default=math.inf) > _OUTAGE_SECONDS

    def persist(self, on: bool) -> None:
        """Whether it never gives up. A server that has started outlasts any outage."""
        self._persists = on

    def close(self) -> None:
        """Makes the requests that are failing give up."""
        self._closed.set()

    def get(self, name: str) -> memoryview | None:
        return self._retried("read", self._store.get, name)

    def exists(self, name: str) -> bool:
        return self._retried("read", self._store.exists, name)

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each object in a folder, by its whole name."""
        return self._retried("list", self._store.sizes, folder)

    def put(self, name: str, data: Data | Path) -> None:
        """Replaces an object whole. A large one goes in parts."""
        self._retried("write", self._store.put, name, data)

    @contextlib.contextmanager
    def downloaded(self, name: str) -> Iterator[str | None]:
        """A temporary copy's path, or None. The block's errors come to name the object instead."""
        with files.temporary() as path:
            try:
                yield path if self._retried("read", self._store.download, name, path) else None
            except CheckpointError as error:
                error.args = (str(error).replace(path, f"{self.url}/{name}"),)
                raise

    def delete(self, names: list[str]) -> None:
        if names:
            self._retried("delete from", self._store.delete, names)

    def create(self, name: str, data: Data) -> Literal["created", "found", "taken"]:
        """Writes an object unless it exists.

        A put that failed may have succeeded, so an object that exists is read back. It is "found"
        if it has these bytes, or if it took several attempts, and otherwise "taken".
        """
        attempts = 0

        def attempt() -> Literal["created", "found", "taken"]:
            nonlocal attempts
            attempts += 1
            if self._store.create(name, data):
                return "created" if attempts == 1 else "found"
            if (held := self._store.get(name)) is None:
                raise OSError("another write of the same object was in progress")
            return "found" if len(held) == len(data) and bytes(held) == data else "taken"

        return self._retried("write", attempt)

    def probe(self) -> None:
        """Raises unless the store can be written, and honours conditional writes."""
        name = f"probe/{secrets.token_hex(8)}"
        self.create(name, b"first")
        honoured = self.create(name, b"second") == "taken"
        self.delete([name])
        if not honoured:
            raise CheckpointError(
                f"the store of {self.url!r} ignores conditional writes (If-None-Match), without "
                "which two servers could both acknowledge; upgrade it, or use another"
            )

    def _retried(self, verb: str, request: Callable[..., _Result], *arguments: Any) -> _Result:
        began, pause, long_wait, warned = math.inf, 0.02, LongWait(), False
        asked, thread = monotonic(), threading.get_ident()
        while True:
            try:
                self._asked[thread] = asked
                return request(*arguments)
            except OSError as error:
                failure = f"cannot {verb} {self.url!r}: {printable(error.strerror or str(error))}"
                began = min(began, monotonic())
                self.outages += monotonic() - asked > _OUTAGE_SECONDS
                waited = monotonic() - began
                # An error with a number is a file system's, which has done its own retrying.
                hopeless = isinstance(error, _Hopeless) or error.errno or waited > _PATIENCE_SECONDS
                if (hopeless and not self._persists) or self._closed.wait(pause):
                    raise CheckpointError(failure) from error
            finally:
                self._asked.pop(thread, None)
            if long_wait.is_due(waited) or (not warned and waited > 2):
                _log.warning("%s; trying again", failure)
                warned = True
            pause = min(2 * pause, _LONGEST_PAUSE)


class _Cloud:
    """One attempt at each request, through obstore. Every failure is an OSError."""

    def __init__(self, url: str) -> None:
        with needs("cloud", f"a checkpoint at {url}"):
            import obstore.exceptions
            import obstore.store
        self._url, self._obstore = url, obstore
        self._stores: dict[float, Any] = {}  # by timeout
        self._thread = threading.local()  # each thread's requests are of one kind

    def get(self, name: str) -> memoryview | None:
        with self._request() as store, contextlib.suppress(FileNotFoundError):
            return memoryview(store.get(name).bytes())
        return None

    def exists(self, name: str) -> bool:
        with self._request() as store, contextlib.suppress(FileNotFoundError):
            return bool(store.head(name))
        return False

    def sizes(self, folder: str) -> dict[str, int]:
        with self._request() as store:
            return {each["path"]: each["size"] for each in store.list(folder).collect()}

    def create(self, name: str, data: Data) -> bool:
        with self._request(len(data)) as store:
            try:
                store.put(name, data, mode="create")
            except self._obstore.exceptions.AlreadyExistsError:
                return False
        return True

    def put(self, name: str, data: Data | Path) -> None:
        size = data.stat().st_size if isinstance(data, Path) else len(data)
        part = max(_PART_BYTES, size // _MOST_PARTS)
        in_flight = min(size, part * _PARTS_AT_ONCE)
        # What would be in flight all at once goes as one request, which the store need not join.
        with self._request(in_flight) as store:
            store.put(
                name,
                data,
                use_multipart=size > in_flight,
                chunk_size=part,
                max_concurrency=_PARTS_AT_ONCE,
            )

    def download(self, name: str, path: str) -> bool:
        with self._request() as store, contextlib.suppress(FileNotFoundError):
            with open(path, "wb") as file:
                file.writelines(store.get(name).stream())
            return True
        return False

    def delete(self, names: list[str]) -> None:
        with self._request() as store, contextlib.suppress(FileNotFoundError):
            store.delete(names)

    @contextlib.contextmanager
    def _request(self, sends: int = 0) -> Iterator[Any]:
        began, timeouts = monotonic(), getattr(self._thread, "timeouts", 0)
        seconds = _REQUEST_SECONDS * 2 ** ((sends // _REQUEST_BYTES).bit_length() + timeouts)
        try:
            yield self._stores.get(seconds) or self._stores.setdefault(seconds, self._open(seconds))
        except (self._obstore.exceptions.BaseError, FileNotFoundError, ValueError) as error:
            self._thread.timeouts = min(timeouts + (monotonic() - began >= seconds), 8)
            raise _explained(error) from error
        if timeouts and sends and monotonic() - began < seconds / 4:
            self._thread.timeouts -= 1

    def _open(self, seconds: float) -> Any:
        options: Any = {
            "read_timeout": datetime.timedelta(seconds=seconds),
            "timeout": datetime.timedelta(days=1),  # for a whole download
            "allow_http": True,  # which is used only for an endpoint that is given as http://
        }
        return self._obstore.store.from_url(
            self._url, client_options=options, retry_config={"max_retries": 0}
        )


def _explained(error: Exception) -> OSError:
    """One line of obstore's many, with the cause in front where it is a common mistake."""
    text = str(error).partition("\n\nDebug source")[0]
    status = re.search(r"status code: (\d{3})", text)
    code = re.search(r"<Code>(\w+)</Code>", text)
    number = int(status[1]) if status else 0
    detail = f"{number} {code[1]}" if code else " ".join(text.split())[:300]
    kind = type(error).__name__
    if "incorrectly configured region" in text or "AuthorizationHeaderMalformed" in detail:
        return _Hopeless("the bucket is in another region; set $AWS_REGION to that one")
    refused = number in (401, 403) or detail in ("400 ExpiredToken", "400 InvalidToken")
    if refused or kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return _Hopeless(
            f"the store refuses these credentials ({detail}); check the cloud's variables"
        )
    if number == 404 or isinstance(error, FileNotFoundError):
        return _Hopeless(f"the bucket does not exist ({detail}); create it first")
    if number == 501 or kind == "NotSupportedError":
        return _Hopeless(
            f"the store lacks conditional writes ({detail}); upgrade it, or use another"
        )
    if "api/token" in text or "metadata" in text:
        return OSError(f"no credentials were found ({detail}); set the cloud's usual variables")
    return _Hopeless(detail) if isinstance(error, ValueError) else OSError(detail)


class _Folder:
    """The same requests on a file system. obstore's would do, but it never syncs."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def get(self, name: str) -> memoryview | None:
        with contextlib.suppress(FileNotFoundError):
            return memoryview((self._root / name).read_bytes())
        return None

    def exists(self, name: str) -> bool:
        # Opened, since NFS may answer a stat from its cache.
        with contextlib.suppress(FileNotFoundError), open(self._root / name, "rb"):
            return True
        return False

    def sizes(self, folder: str) -> dict[str, int]:
        path = self._root / folder
        while True:
            try:
                names = os.listdir(path)
            except FileNotFoundError:
                return {}
            # One that has gone meanwhile may have a successor, which these names lack.
            with contextlib.suppress(FileNotFoundError):
                return {f"{folder}/{name}": (path / name).lstat().st_size for name in names}

    def create(self, name: str, data: Data) -> bool:
        with self._draft(name, data) as (draft, path):
            try:
                os.link(draft, path)
            except FileExistsError:
                return False
        return True

    def put(self, name: str, data: Data | Path) -> None:
        with self._draft(name, data) as (draft, path):
            os.replace(draft, path)

    def download(self, name: str, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(shutil.copyfile(self._root / name, path))
        return False

    def delete(self, names: list[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)
        for draft in (self._root / "drafts").glob("*"):  # which a killed server may have left
            with contextlib.suppress(FileNotFoundError):
                if draft.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                    draft.unlink()

    @contextlib.contextmanager
    def _draft(self, name: str, data: Data | Path) -> Iterator[tuple[Path, Path]]:
        path, drafts = self._root / name, self._root / "drafts"
        for folder in drafts, path.parent:
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
                files.sync_directory(str(folder))
        draft = drafts / f"{path.name}-{secrets.token_hex(8)}"
        try:
            with open(draft, "xb") as file:
                if isinstance(data, Path):
                    with open(data, "rb") as source:
                        shutil.copyfileobj(source, file, 1 << 20)
                else:
                    file.write(data)
                file.flush()
                files.sync_file(file.fileno())
            yield draft, path
            files.sync_directory(str(path))
        finally:
            draft.unlink(missing_ok=True)
