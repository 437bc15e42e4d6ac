"""Every call that the released interface allowed is still allowed, and means the same."""

import inspect
import pathlib
import re

import pytest

from support.released import FOLDER

# tests/test_surface.py holds this file to today's code.
TODAY = pathlib.Path(__file__).parents[1] / "surface.txt"
_CALLABLE = re.compile(r"(?P<name>(?:await )?[\w.]+(?:\(\)\.\w+)?)\((?P<parameters>.*)\)")


def parameters(text):
    """A printed signature's parameters, as `inspect.Parameter`s whose defaults are their text."""
    flat, found, kind = text, [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    while nested := re.search(r"\([^()]*\)|<[^<>]*>", flat):  # blanked, to hide their commas
        flat = flat[: nested.start()] + "_" * len(nested[0]) + flat[nested.end() :]
    for match in re.finditer(r"[^, ][^,]*", flat):
        name, _, default = text[match.start() : match.end()].partition("=")
        if name == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
        elif name.startswith("**"):
            found.append(inspect.Parameter(name[2:], inspect.Parameter.VAR_KEYWORD))
        else:
            found.append(inspect.Parameter(name, kind, default=default or inspect.Parameter.empty))
    return found


def same_default(old, new):
    """A default that prints as a call, such as Staleness(...), may have gained arguments."""
    return old in (new, inspect.Parameter.empty) or (
        old.endswith(")") and old[0].isalpha() and str(new).startswith(old[:-1] + ", ")
    )


def still_holds(old, new):
    """Whether a line of today's surface allows all that a released line did."""
    if old.startswith("$"):  # a flag may gain spellings
        return old.split()[:3] == new.split()[:3] and {*old.split()} <= {*new.split()}
    if " < " in old and " < " in new:  # an error may gain bases
        return old.split()[0] == new.split()[0] and {*re.findall(r"\w+", old)} <= {
            *re.findall(r"\w+", new)
        }
    before, after = _CALLABLE.fullmatch(old), _CALLABLE.fullmatch(new)
    if not (before and after and before["name"] == after["name"]):
        return old == new
    given = parameters(after["parameters"])
    added = {each.name: each for each in given}
    for place, each in enumerate(parameters(before["parameters"])):
        now = added.pop(each.name, None)
        if now is None or not same_default(each.default, now.default):
            return False
        if each.kind is each.POSITIONAL_OR_KEYWORD and (now.kind, given[place]) != (each.kind, now):
            return False
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in added.values())


def test_every_released_name_signature_and_flag_still_holds(released):
    pinned, today = (path.read_text().splitlines() for path in (FOLDER / "surface.txt", TODAY))
    assert len(pinned) == 201
    assert [old for old in pinned if not any(still_holds(old, new) for new in today)] == []


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ("gp.f(a, b=(1, 2), *, c=S(x=1))", True),
        ("gp.f(a=0, b=(1, 2), c=S(x=1, y=2), *, d=None)", True),
        ("gp.g(a, b=(1, 2), *, c=S(x=1))", False),
        ("await gp.f(a, b=(1, 2), *, c=S(x=1))", False),
        ("gp.f(a, b=(1, 3), *, c=S(x=1))", False),
        ("gp.f(a, b=(1, 2), *, c=S(x=10))", False),
        ("gp.f(a, *, b=(1, 2), c=S(x=1))", False),
        ("gp.f(a, d=0, b=(1, 2), *, c=S(x=1))", False),
        ("gp.f(a, b=(1, 2), *, c=S(x=1), d)", False),
        ("gp.f(a, b=(1, 2))", False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(new, holds):
    assert still_holds("gp.f(a, b=(1, 2), *, c=S(x=1))", new) == holds
