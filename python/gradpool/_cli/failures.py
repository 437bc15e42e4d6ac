"""A user's mistake as one line on stderr, with no usage text or traceback around it."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import click

from .._base.extras import MissingExtraError
from .._base.wording import printable
from ..errors import GradpoolError


class Misuse(click.ClickException):
    exit_code = 2


class TerseCommand(click.Command):
    """Exits with 2 if the arguments cannot be parsed, and with 1 if they cannot be carried out."""

    def __init__(
        self,
        *args: Any,
        wording: Mapping[str, str] | None = None,
        remedies: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes click's arguments, and two more.

        Args:
            wording: Replaces the Python arguments that the library's errors name with flags.
            remedies: What to do about a first mistake, by a pattern that click's message matches.
        """
        super().__init__(*args, **kwargs)
        self._wording = wording or {}
        self._remedies = remedies or {}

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
            raise Misuse(printable(self._with_remedy(error))) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except MemoryError:
            raise click.ClickException("out of memory") from None
        except (GradpoolError, MissingExtraError, OSError, ValueError, TypeError) as error:
            text = re.sub(r"^\[Errno -?\d+\] ", "", str(error))
            for python, flag in self._wording.items():
                text = re.sub(rf"(?<![\w/'.-]){re.escape(python)}(?!\w)", flag, text)
            raise click.ClickException(printable(text)) from None

    def _with_remedy(self, error: click.UsageError) -> str:
        """click's message. A remedy takes the place of its guess at a misspelt option."""
        text = error.message if isinstance(error, click.NoSuchOption) else error.format_message()
        for pattern, remedy in self._remedies.items():
            if re.search(pattern, text):
                return f"{text.rstrip('.')}; {remedy}"
        return error.format_message()
