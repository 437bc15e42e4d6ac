"""The arithmetic between a model and its anchors."""

import contextlib
import hashlib
from collections.abc import Container, Iterator

import numpy as np
import torch

from ..._native import Tensors, copy_to_both, write_drift
from ..._tensors.arrays import Array
from ..._tensors.layout import Output
from .._model.arrays import as_tensor
from .._model.module import ModuleTensors

Arrays = dict[int, Array]  # some of a model's tensors, by increasing index


class Anchors:
    """The server's values of each tensor, as a worker last took them in. They are on the host.

    A parameter's drift is its anchor minus its values now.
    """

    def __init__(self, replica: ModuleTensors) -> None:
        self._replica = replica
        self._layout = replica.layout
        self.tensors = self._layout.native.empty(None)
        self._arrays = self.tensors.arrays()

    def of(self, indices: list[int]) -> Arrays:
        return {index: self._arrays[index] for index in indices}

    def blank(self, indices: list[int]) -> Arrays:
        """New memory for some tensors."""
        return dict(zip(indices, self._layout.native.empty(indices).arrays(), strict=True))

    def bound(self, arrays: Arrays) -> Output:
        """Arrays in the form that is pushed from and pulled into."""
        indices = None if len(arrays) == len(self._layout) else list(arrays)
        return self._layout.write(list(arrays.values()), "tensor {}", indices)

    def digest(self, indices: list[int]) -> str:
        """Identifies some anchors by their names and bits, whichever server or run holds them."""
        digest = hashlib.sha256()
        for index in sorted(indices, key=self._layout.names.__getitem__):
            digest.update(self._layout.names[index].encode())
            digest.update(self._arrays[index].reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def hold(self, arrays: Arrays) -> bool:
        """Whether these are the anchors' values."""
        return all(np.array_equal(array, self._arrays[index]) for index, array in arrays.items())

    def travelling(self, indices: list[int]) -> list[int]:
        """All but the parameters that are frozen and equal to their anchors.

        Those are not pushed, so they are spared the outer weight decay too.
        """
        parameters = self._replica.parameters
        frozen = [i for i in indices if i in parameters and not parameters[i].requires_grad]
        resting = set(frozen).difference(self.unlike(self.of(frozen)))
        return [index for index in indices if index not in resting]

    def unlike(self, arrays: Arrays) -> list[int]:
        """Those of some parameters whose values in the model are not these."""
        replica = self._replica
        parameters = {index: replica.parameters[index] for index in arrays}
        mirrored = {} if replica.mirror is None else replica.mirror.download(parameters)

        def differs(index: int) -> bool:
            if (now := mirrored.get(index)) is None:
                now = replica.array(index, parameters[index], "tensor")[0]
            return not torch.equal(as_tensor(now), as_tensor(arrays[index]))

        return list(filter(differs, arrays))

    def copy_model(self, target: Arrays) -> None:
        self._model(list(target)).tensors.copy_to(self.bound(target).tensors, False)

    def write_drift(self, target: Arrays) -> bool:
        """Writes each parameter's drift and each buffer's values. Returns if they are finite."""
        now = self._model(list(target)).tensors
        return write_drift(self.tensors, now, self.bound(target).tensors)

    def reset_model(self, indices: list[int]) -> None:
        """Gives some of the model's tensors the values of their anchors."""
        with self._writing(indices, needed=()) as model:
            self.bound(self.of(indices)).tensors.copy_to(model, False)

    def take_in(self, answer: Arrays, mix: float, pushed: Arrays) -> None:
        """Makes the server's `answer` the anchors, and merges it into the model.

        A parameter with `pushed` values keeps what it has moved since. Any other keeps `mix` of its
        own values. A buffer keeps nothing, since a sum could take a variance below 0.
        """
        by_index = [answer.get(index) for index in range(len(self._layout))]
        received = self._layout.read(by_index, "tensor {}", partial=True)  # which may be read-only
        mixed = set(filter(self._is_trained, answer)) if mix else set()
        with self._writing(list(answer), needed=mixed.union(pushed)) as model:
            if not mix and not pushed:
                return copy_to_both(received, model, self.tensors)
            for (index, new), now in zip(answer.items(), model.arrays(), strict=True):
                if index in pushed:
                    as_tensor(now).sub_(as_tensor(pushed[index])).add_(as_tensor(new))
                elif index in mixed:
                    as_tensor(now).lerp_(as_tensor(new), 1 - mix)
                else:
                    np.copyto(now, new)
        received.copy_to(self.tensors, False)

    def _is_trained(self, index: int) -> bool:
        parameter = self._replica.parameters.get(index)
        return parameter is not None and parameter.requires_grad

    def _model(self, indices: list[int], needed: Container[int] | None = None) -> Output:
        """Some of the model's tensors. With `needed`, only those have their values."""
        whole = len(indices) == len(self._layout)
        return self._replica.bind_mirror(None if whole else indices, needed)

    @contextlib.contextmanager
    def _writing(self, indices: list[int], needed: Container[int]) -> Iterator[Tensors]:
        out = self._model(indices, needed)
        try:
            yield out.tensors
        except BaseException:
            out.abandon()
            raise
        out.finish()
