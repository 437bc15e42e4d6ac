"""Records gradpool's warnings, for tests that count them or look at where they point.

The garbage collector warns of an unclosed socket whenever it gets to it, which may be during a
later test. `pytest.warns` would record that too.
"""

import contextlib
import warnings

import pytest


@contextlib.contextmanager
def recorded():
    """The list of the block's warnings, which may stay empty."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("ignore", ResourceWarning)
        yield caught


@contextlib.contextmanager
def warns(match):
    """The list of the block's warnings, of which one must be a UserWarning that matches."""
    with pytest.warns(UserWarning, match=match) as caught:
        warnings.simplefilter("ignore", ResourceWarning)
        yield caught
