"""How a wrapper's tensors correspond to those of a server that somebody else initialised."""

from collections.abc import Iterable

import msgspec

from .._base.wording import quoted
from .._native import Tensors
from .._tensors.layout import Indices, Layout, Output
from .._tensors.names import spelling_of
from ..errors import TensorMismatchError
from .backend import Push


class LayoutMatch:
    """The constructor raises unless the server has the wrapper's shapes, dtypes and buffers.

    It may hold them in another order, and under other names (see names.py).

    Attributes:
        theirs: The server's layout.
        ours: The wrapper's, under the server's names.
        spare: The server's obsolete tensors, which the wrapper lacks and leaves alone.
        same_order: Whether the wrapper's tensors are the server's as they are, which is usual.
    """

    def __init__(self, wrappers: Layout, theirs: Layout) -> None:
        _, self.spare, doubles = spelling_of(wrappers, theirs.names)
        for second, first in doubles.items():  # of which one would go stale, and then be exported
            raise TensorMismatchError(
                f"the given model lacks {quoted(second)} as a tensor apart from {quoted(first)}, "
                "but the server's has both; leave it out there, as with `gradpool serve --skip`"
            )
        self.theirs, self.ours = theirs, respelt(wrappers, theirs.names)
        used = Layout(s for s in theirs.specs if s.name not in self.spare) if self.spare else theirs
        used.check_same(self.ours, "the given model", "the server's", buffers=True)
        self.same_order = theirs.names == self.ours.names

    def reordered(self, tensors: Tensors) -> Tensors:
        """Some or all of the wrapper's tensors, in the server's order."""
        return self.theirs.adopt(tensors, self.ours)

    def reorder_push(self, push: Push) -> None:
        push.tensors, push.on_lent = self.reordered(push.tensors), None
        if push.groups is not None:
            # A spare tensor is never pushed, so any group will do for it.
            push.groups = push.groups.select([self.ours.index.get(n, 0) for n in self.theirs.names])

    def reordered_output(self, out: Output) -> Output:
        return out.rebound(self.reordered(out.tensors))

    def our_indices(self, indices: Indices) -> Indices:
        """The wrapper's indices of some of the server's tensors."""
        if indices is None or self.same_order:
            return indices
        names = {self.theirs.names[index] for index in indices} - self.spare
        return sorted(self.ours.index[name] for name in names)


def respelt(layout: Layout, names: Iterable[str]) -> Layout:
    """A layout whose tensors are called as in `names`, where those are other names for them."""
    if not (theirs := spelling_of(layout, names).theirs):
        return layout
    return Layout(msgspec.structs.replace(s, name=theirs.get(s.name, s.name)) for s in layout.specs)
