"""Warns when a setting is assigned as an attribute, as in `client.timeout = 5`.

Settings are read once, by the constructor, so such an assignment would silently do nothing.
"""

import inspect
import warnings
from collections.abc import Callable, Collection
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def fixed_settings(*others: str, but: Collection[str] = ()) -> Callable[[_Class], _Class]:
    """A class decorator that guards the constructor's argument names, and `others`.

    Names that the class already defines are left alone, as are those in `but`.
    """

    def guard(cls: _Class) -> _Class:
        for name in (*inspect.signature(cls).parameters, *others):
            if name not in but and not hasattr(cls, name):
                setattr(cls, name, _FixedSetting(cls.__name__, name))
        return cls

    return guard


class _FixedSetting:
    """An attribute that warns when it is set, and otherwise behaves as an ordinary one."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner = owner
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None or self._name not in vars(instance):
            raise AttributeError(f"{self._owner!r} object has no attribute {self._name!r}")
        return vars(instance)[self._name]

    def __set__(self, instance: object, value: object) -> None:
        warnings.warn(
            f"assigning to {self._owner}.{self._name} has no effect, since settings are fixed at "
            f"construction; create a new {self._owner} with that setting",
            stacklevel=2,
        )
        vars(instance)[self._name] = value

    def __delete__(self, instance: object) -> None:
        self.__get__(instance)
        del vars(instance)[self._name]
