"""`with`, for everything that has `close()`."""

from typing import Self


class Closing:
    def close(self) -> None:
        raise NotImplementedError

    def _close_after(self, error: BaseException) -> None:
        """Closes when `error` has ended the `with` block."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._close_after(error)
