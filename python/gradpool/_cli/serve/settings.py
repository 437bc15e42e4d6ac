"""A flag for each of a server's settings, laid one by one over the saved or default ones."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from ..._protocol.settings import Settings
from ..._protocol.strategy import AveragingStrategy
from ..._update.optimizers import CLASSES, Optimizer, Optimizers

_Command = TypeVar("_Command", bound=Callable[..., None])

_STRATEGIES = "weighted, arithmetic, momentum:BETA, ema:DECAY, median or trimmed-mean:FRACTION"
_HYPERPARAMETERS = {field.name for cls in CLASSES.values() for field in dataclasses.fields(cls)}


def _clearable(
    *names: str, kind: type[int | float], words: tuple[str, ...] = (), help: str
) -> Callable[[_Command], _Command]:
    """An option that takes a number, one of `words`, or "none", which clears a saved setting."""
    words = (*words, "none")

    def convert(text: str) -> object:
        if (word := text.lower()) in words:
            return None if word == "none" else word
        try:
            return kind(text)
        except ValueError:
            number = "an integer" if kind is int else "a number"
            raise ValueError(f"{text!r} is not {' or '.join((number, *words))}") from None

    metavar = "|".join(("N" if kind is int else "X", *words))
    return click.option(*names, type=convert, metavar=metavar, help=help)


def _strategy(text: str) -> AveragingStrategy:
    match text.lower().replace("trimmed-", "trimmed_").split(":"):
        case ["weighted" | "arithmetic" | "median" as kind]:
            return AveragingStrategy(kind)
        case ["momentum" | "ema" | "trimmed_mean" as kind, rate]:
            return AveragingStrategy(kind, float(rate))
    raise ValueError(f"{text!r} is not {_STRATEGIES}")


def _switch(name: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(f"--{name}/--no-{name}", default=None, help=help)


def _number(name: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(f"--{name}", type=float, metavar="X", help=help)


_OPTIONS = [
    _clearable(
        "--workers",
        "num_nodes",
        kind=int,
        help="Worker ids are 0 to N-1. By default, any id may contribute.",
    ),
    _clearable(
        "--quorum",
        "expected_updates_per_round",
        kind=int,
        words=("all",),
        help="The contributions that close a round: --workers by default. Without either, "
        "each gradient is a step, and the first DiLoCo worker makes it all.",
    ),
    _clearable(
        "--min-updates",
        "--min-updates-per-round",
        "min_updates_per_round",
        kind=int,
        help="The fewest with which a round may close short.",
    ),
    _clearable(
        "--round-timeout",
        kind=float,
        help="Seconds from a round's first contribution until it closes short.",
    ),
    _clearable(
        "--lost-after",
        kind=float,
        help="Seconds from a dropped connection until its worker is lost; 3 by default.",
    ),
    click.option(
        "--strategy",
        type=_strategy,
        metavar="NAME",
        help=f"How a round is combined: {_STRATEGIES}. The default is weighted.",
    ),
    click.option(
        "--optimizer",
        type=click.Choice([*CLASSES, "none"], case_sensitive=False),
        metavar="NAME",
        help=f"{', '.join(CLASSES)} or none, in any case. Without one, pushes bring their own. "
        "The flags below default as in torch.optim, and apply to every parameter group.",
    ),
    _number("lr", "The learning rate."),
    _number("weight-decay", "For all but SparseAdam and Yogi."),
    _number("momentum", "For SGD and RMSprop."),
    _number("dampening", "For SGD."),
    _switch("nesterov", "For SGD."),
    click.option("--betas", type=float, nargs=2, metavar="X X", help="For the Adams and Yogi."),
    _number("eps", "For all but SGD."),
    _number("alpha", "For RMSprop."),
    _switch("centered", "For RMSprop."),
    _clearable(
        "--clip-grad-norm",
        kind=float,
        help="The most that a round's gradient norm may be.",
    ),
    _clearable(
        "--staleness-limit",
        kind=int,
        help="Refuse contributions computed more versions ago than this.",
    ),
    _number(
        "staleness-factor", "Damp a contribution by this for each version it is late; 1 by default."
    ),
    _number(
        "staleness-exponent",
        "Also divide one that is s late by (1 + s) to this power; 0 by default.",
    ),
    _switch("repeats", "Let a worker contribute several times to a round, and never wait for it."),
    _switch("deterministic", "Sum in worker order (default), or on arrival in less memory."),
    _switch("check-finite", "Refuse NaNs and infinities (default)."),
]


def options(command: _Command) -> _Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's values that the user typed."""
    source = click.get_current_context().get_parameter_source
    default = click.core.ParameterSource.DEFAULT
    return {name: value for name, value in values.items() if source(name) is not default}


def override(settings: Settings, flags: Mapping[str, Any]) -> Settings:
    """`settings`, changed only in what the `given` flags name."""
    changes = dict(flags)
    hyperparameters = {name: changes.pop(name) for name in flags if name in _HYPERPARAMETERS}
    staleness = {
        name.removeprefix("staleness_"): changes.pop(name)
        for name in flags
        if name.startswith("staleness_")
    }
    changes["staleness"] = dataclasses.replace(settings.staleness, **staleness)
    changes["optimizer"] = _optimizers(settings.optimizer, flags.get("optimizer"), hyperparameters)
    return dataclasses.replace(settings, **changes)


def _optimizers(
    saved: Optimizers | None, name: str | None, hyperparameters: Mapping[str, Any]
) -> Optimizers | None:
    if name == "none" or (name is None and saved is None):
        if hyperparameters:
            raise click.UsageError(f"{_flag(min(hyperparameters))} needs an --optimizer")
        return None

    def adjusted(optimizer: Optimizer | None) -> Optimizer:
        if name is not None and not isinstance(optimizer, CLASSES[name]):
            optimizer = CLASSES[name]()
        assert optimizer is not None
        if foreign := hyperparameters.keys() - vars(optimizer).keys():
            raise click.UsageError(
                f"{type(optimizer).__name__} has no {_flag(min(foreign))}; it takes "
                + ", ".join(map(_flag, vars(optimizer)))
            )
        return dataclasses.replace(optimizer, **hyperparameters)

    if isinstance(saved, Mapping):  # parameter groups, saved from Python
        return {tensor: adjusted(optimizer) for tensor, optimizer in saved.items()}
    return adjusted(saved)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
