"""A rank's share of the next mean."""

import dataclasses


@dataclasses.dataclass
class RankWeight:
    """What the program has said of this rank's weight since the last step.

    Attributes:
        rows: The length of its share of a batch that has yet to be stepped on.
        chosen: A weight that it gave, which outranks that length.
        per_pass: Whether that came from `weighted()`, and so weighs only the coming gradients.
        spent: Whether that `with` block has ended.
    """

    rows: int | None = None
    chosen: float | None = None
    per_pass: bool = False
    spent: bool = False

    def value(self, given: float | None = None) -> float | None:
        """The weight, in a call that was `given` one or not. An empty share weighs nothing."""
        if self.rows == 0:
            return 0
        if given is not None:
            return given
        return self.rows if self.chosen is None else self.chosen

    @property
    def of_pass(self) -> float | None:
        """The weight from `weighted()`, if there is one."""
        return self.chosen if self.per_pass else None

    def drop_spent(self) -> None:
        """For gradients that are cleared without a step, and take their weight with them."""
        if self.per_pass and self.spent:
            self.chosen, self.per_pass = None, False

    def reset(self) -> None:
        self.rows, self.chosen, self.per_pass = None, None, False
