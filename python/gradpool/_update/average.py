"""`gp.average`: the weighted mean of models, with no server."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .. import _native
from .._base import checks
from .._tensors.arrays import ModelLike
from .._tensors.layout import Layout, Output


def average(
    models: Iterable[ModelLike],
    weights: Iterable[float] | None = None,
    *,
    out: ModelLike | None = None,
) -> Any:
    """The weighted mean of models, in one pass and without a finite check.

    Returns a dict for mappings and a list for lists, with the first model's order and dtypes.
    Integer and boolean tensors beside floats, such as a state_dict's counters, take the maximum.
    `out` may be one of the models.
    """
    if isinstance(models, Mapping | np.ndarray) or not isinstance(models, Iterable):
        raise TypeError(f"models must be a list of models, not {type(models).__name__}")
    models = list(models)
    if not models:
        raise ValueError("there are no models to average")
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable | None):
        raise TypeError(f"weights must be a list of numbers, not {type(weights).__name__}")
    shares = [1.0] * len(models) if weights is None else list(weights)
    if len(shares) != len(models):
        raise ValueError(f"there are {len(shares)} weights for {len(models)} models")
    shares = [checks.number(f"the weight of model {k}", w) for k, w in enumerate(shares)]
    if not any(shares):
        raise ValueError("the weights sum to 0")

    layout, first = Layout.of(models[0])
    if layout.specs and not any("float" in spec.dtype for spec in layout.specs):
        raise ValueError(
            "these models hold only integers or booleans, whose mean would not fit their dtype; "
            "convert them to floats"
        )
    rest = [
        layout.read(layout.match_list(model), f"tensor {{}} of model {k}")
        for k, model in enumerate(models[1:], start=1)
    ]
    if out is None:
        output = Output(layout.native.empty(None))
    else:
        output = layout.write(layout.match_list(out), "output {}")
    terms = tuple((tensors, w, 1.0) for tensors, w in zip([first, *rest], shares, strict=True))
    # Tied tensors, averaged in place one after the other, would read each other's results.
    tied = out is not None and any(output.tensors.crosses(tensors) for tensors, _, _ in terms)
    result = layout.native.empty(None) if tied else output.tensors
    _native.apply(layout.native, terms, True, (result,), None, None, None)
    if tied:
        result.copy_to(output.tensors, False)
    output.finish()
    return layout.by_name(output.arrays()) if isinstance(models[0], Mapping) else output.arrays()
