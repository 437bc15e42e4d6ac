"""The former names of `RemoteModel` and its methods."""

from typing import Any, Self

from .._client.base_versions import VersionVector
from .._client.remote_model import RemoteModel, ServerOrClient

__all__ = ["ServerAccess", "ServerOrClient"]


class _Access(RemoteModel):
    repeat = RemoteModel.retrying

    @property
    def model(self) -> Self:
        return self

    def mark(self) -> VersionVector:
        return self.versions


class ServerAccess(_Access):
    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return _Access.connect(*arguments, **options)

    def __init__(self, *arguments: Any, **options: Any) -> None: ...
