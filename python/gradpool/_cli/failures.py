"""A user's mistake as one line on stderr, with no usage text or traceback around it."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import click

from .._base.extras import MissingExtraError
from .._base.wording import printable
from ..errors import GradpoolError


class _Misuse(click.ClickException):
    exit_code = 2


class TerseCommand(click.Command):
    """Exits with 2 if the arguments cannot be parsed, and with 1 if they cannot be carried out."""

    def __init__(self, *args: Any, wording: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        """`wording` replaces the Python arguments that the library's errors name with flags."""
        super().__init__(*args, **kwargs)
        self._wording = wording or {}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with self._one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with self._one_line():
            return super().invoke(ctx)

    @contextlib.contextmanager
    def _one_line(self) -> Iterator[None]:
        try:
            yield
        except click.UsageError as error:
            raise _Misuse(printable(error.format_message())) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except MemoryError:
            raise click.ClickException("out of memory") from None
        except (GradpoolError, MissingExtraError, OSError, ValueError, TypeError) as error:
            text = re.sub(r"^\[Errno -?\d+\] ", "", str(error))
            for python, flag in self._wording.items():
                text = re.sub(rf"(?<![\w/'.-]){re.escape(python)}(?!\w)", flag, text)
            raise click.ClickException(printable(text)) from None
