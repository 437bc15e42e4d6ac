"""Imports of optional dependencies, with the install command when one is missing."""

import contextlib
from collections.abc import Iterator


class MissingExtraError(ImportError):
    """Its text is one line, fit to show without a traceback."""


@contextlib.contextmanager
def needs(extra: str, feature: str) -> Iterator[None]:
    """Wraps the imports that an extra provides: `with needs("ray", "gradpool.ray"): import ray`.

    A package that is installed but fails to load keeps its own error.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs {error.name or 'a package'}, which is not installed: "
            f'pip install "gradpool[{extra}]" (from a checkout, pip install ".[{extra}]")',
            name=error.name,
        ) from error
