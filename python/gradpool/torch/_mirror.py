"""The pinned host memory through which a module's CUDA tensors travel."""

import functools
import logging
from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np
import torch

from .._tensors.arrays import Array
from .._tensors.layout import Layout
from . import _cuda
from ._arrays import Order, as_tensor, real_view

_log = logging.getLogger("gradpool.training")


class Mirror:
    """One pinned block in a model's packed layout, with a slot for each tensor.

    A slot carries whatever is travelling: a gradient, its mean, or the tensor's own values. So its
    contents last only until the next call that names its index, and say nothing of the GPU's.

    A call queues all its copies on a side stream, and returns once they are done. Between calls
    the host may therefore use the slots, and any stream the tensors.

    Calls leave out a tensor that does not fit its slot, or is not on a GPU. Such a tensor takes the
    plain copies of `to_array` and `store`, after which a wrong shape or dtype is reported.
    """

    def __init__(self, layout: Layout, orders: list[Order]) -> None:
        self._layout = layout
        self._orders = orders
        self._streams: dict[torch.device, _cuda.SideStream] = {}

    def download(
        self, tensors: Mapping[int, torch.Tensor | None], needed: Container[int] | None = None
    ) -> dict[int, Array]:
        """The slots of the tensors that fit. All, or only those `needed`, get their values."""
        views = self._views(tensors)
        self._copy({i: v for i, v in views.items() if needed is None or i in needed}, upload=False)
        return {index: self._slots[index][0] for index in views}

    def upload(
        self, tensors: Mapping[int, torch.Tensor | None], arrays: Mapping[int, Array]
    ) -> Container[int]:
        """Writes the tensors that fit, and returns their indices.

        Each gets the values of its entry in `arrays`, or without one, those already in its slot.
        """
        views = self._views(tensors)
        for index in views.keys() & arrays.keys():
            if arrays[index] is not (slot := self._slots[index][0]):
                np.copyto(slot, arrays[index])
        self._copy(views, upload=True)
        return views.keys()

    def release(self) -> None:
        """Gives up the block, for torch to use again. A later call would take another."""
        vars(self).pop("_slots", None)

    @functools.cached_property
    def _slots(self) -> list[tuple[Array, torch.Tensor]]:
        """Each slot as an array and as a tensor. A rank that never stages never allocates them."""
        size = self._layout.nbytes
        with torch.inference_mode(False):  # or only that mode could write them
            try:
                block = _cuda.pinned_bytes(size)
            except RuntimeError as error:
                _log.warning("cannot pin %d bytes, so GPU copies will be slower: %s", size, error)
                block = torch.empty(size, dtype=torch.uint8, device="cpu")
            arrays = self._layout.native.packed(block.numpy().data, None).arrays()
            return [(array, as_tensor(array)) for array in arrays]

    def _views(self, tensors: Mapping[int, torch.Tensor | None]) -> dict[int, torch.Tensor]:
        """The tensors that fit, each in the shape of its slot."""
        views = {}
        for index, tensor in tensors.items():
            if tensor is None or not _cuda.holds(tensor) or tensor.layout is not torch.strided:
                continue
            if tensor.is_conj() or tensor.is_neg():
                continue
            view, slot = real_view(tensor.detach(), self._orders[index]), self._slots[index][1]
            if view.dtype is slot.dtype and view.shape == slot.shape:
                views[index] = view
        return views

    def _copy(self, views: Mapping[int, torch.Tensor], *, upload: bool) -> None:
        """Starts every GPU's copies before it waits for any."""
        copies = defaultdict(list)
        for index, view in views.items():
            slot = self._slots[index][1]
            copies[view.device].append((view, slot) if upload else (slot, view))
        for device in copies.keys() - self._streams.keys():
            self._streams[device] = _cuda.SideStream(device)
        try:
            for device, pairs in copies.items():
                self._streams[device].start(pairs)
        finally:  # after Ctrl-C too, or a copy could land in memory that has been reused
            for device in copies:
                self._streams[device].wait()
