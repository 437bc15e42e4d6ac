"""The pinned host memory through which a module's CUDA tensors travel."""

import functools
import logging
from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np
import torch

from ..._tensors.arrays import Array
from ..._tensors.layout import Layout
from . import cuda as _cuda
from .arrays import Order, as_tensor, real_view

_log = logging.getLogger("gradpool.training")

_Slots = list[tuple[Array, torch.Tensor]]  # each slot as an array and as a tensor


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
        slots, views = self._views(tensors)
        wanted = {i: view for i, view in views.items() if needed is None or i in needed}
        self._copy(slots, wanted, upload=False)
        return {index: slots[index][0] for index in views}

    def upload(
        self, tensors: Mapping[int, torch.Tensor | None], arrays: Mapping[int, Array]
    ) -> Container[int]:
        """Writes the tensors that fit, and returns their indices.

        Each gets the values of its entry in `arrays`, or without one, those already in its slot.
        """
        slots, views = self._views(tensors)
        for index in views.keys() & arrays.keys():
            if arrays[index] is not (slot := slots[index][0]):
                np.copyto(slot, arrays[index])
        self._copy(slots, views, upload=True)
        return views.keys()

    def release(self) -> None:
        """Gives up the block. A later call would take another.

        `DiLoCo.leave` may do this in the middle of a call, so each call looks the slots up once.
        """
        vars(self).pop("_slots", None)

    @functools.cached_property
    def _slots(self) -> _Slots:
        """A rank that never stages never allocates them."""
        size = self._layout.nbytes
        with torch.inference_mode(False):  # or only that mode could write them
            try:
                block = _cuda.pinned_bytes(size)
            except RuntimeError as error:
                _log.warning("cannot pin %d bytes, so GPU copies will be slower: %s", size, error)
                block = torch.empty(size, dtype=torch.uint8, device="cpu")
            arrays = self._layout.native.packed(block.numpy().data, None).arrays()
            return [(array, as_tensor(array)) for array in arrays]

    def _views(
        self, tensors: Mapping[int, torch.Tensor | None]
    ) -> tuple[_Slots, dict[int, torch.Tensor]]:
        """The slots, if any is needed, and the tensors that fit, each in the shape of its slot."""
        slots: _Slots = []
        views = {}
        for index, tensor in tensors.items():
            if tensor is None or not _cuda.holds(tensor) or tensor.layout is not torch.strided:
                continue
            if tensor.is_conj() or tensor.is_neg():
                continue
            slots = slots or self._slots
            view, slot = real_view(tensor.detach(), self._orders[index]), slots[index][1]
            if view.dtype is slot.dtype and view.shape == slot.shape:
                views[index] = view
        return slots, views

    def _copy(self, slots: _Slots, views: Mapping[int, torch.Tensor], *, upload: bool) -> None:
        """Starts every GPU's copies before it waits for any."""
        copies = defaultdict(list)
        for index, view in views.items():
            slot = slots[index][1]
            copies[view.device].append((view, slot) if upload else (slot, view))
        for device in copies.keys() - self._streams.keys():
            self._streams[device] = _cuda.SideStream(device)
        try:
            for device, pairs in copies.items():
                self._streams[device].start(pairs)
        finally:  # after Ctrl-C too, or a copy could land in memory that has been reused
            for device in copies:
                self._streams[device].wait()
