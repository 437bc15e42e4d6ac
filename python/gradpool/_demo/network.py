"""A classifier with one hidden layer of rectified units, and its gradients."""

from collections.abc import Mapping

import numpy as np

from .._tensors.arrays import Array
from .digits import Digits

_INPUTS, _HIDDEN, _CLASSES = 64, 128, 10


def initial() -> dict[str, Array]:
    rng = np.random.default_rng(0)
    model = {}
    for layer, inputs, outputs in [("hidden", _INPUTS, _HIDDEN), ("output", _HIDDEN, _CLASSES)]:
        weight = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        model[f"{layer}.weight"] = weight.astype(np.float32)
        model[f"{layer}.bias"] = np.zeros(outputs, np.float32)
    return model


def gradients(model: Mapping[str, Array], batch: Digits) -> dict[str, Array]:
    """The gradients of `loss`, by tensor name."""
    hidden, log_probabilities = _forward(model, batch.images)
    d_output = np.exp(log_probabilities)
    d_output[np.arange(len(d_output)), batch.labels] -= 1
    d_output /= len(d_output)
    d_hidden = (d_output @ model["output.weight"].T) * (hidden > 0)
    return {
        "hidden.weight": batch.images.T @ d_hidden,
        "hidden.bias": d_hidden.sum(axis=0),
        "output.weight": hidden.T @ d_output,
        "output.bias": d_output.sum(axis=0),
    }


def loss(model: Mapping[str, Array], data: Digits) -> float:
    """The mean cross-entropy."""
    log_probabilities = _forward(model, data.images)[1]
    return -float(log_probabilities[np.arange(len(data.labels)), data.labels].mean())


def accuracy(model: Mapping[str, Array], data: Digits) -> float:
    return float((_forward(model, data.images)[1].argmax(axis=1) == data.labels).mean())


def _forward(model: Mapping[str, Array], images: Array) -> tuple[Array, Array]:
    """The hidden activations, and each class's log-probability."""
    hidden = np.maximum(images @ model["hidden.weight"] + model["hidden.bias"], 0)
    logits = hidden @ model["output.weight"] + model["output.bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
