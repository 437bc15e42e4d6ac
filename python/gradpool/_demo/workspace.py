"""The folder through which the workers get the data, and report their progress."""

from pathlib import Path

import msgspec
import numpy as np

from .digits import Digits


class Report(msgspec.Struct):
    """Rank 0's model after an epoch."""

    epoch: int
    train_loss: float
    test_loss: float
    test_accuracy: float


class AppliedShare(msgspec.Struct):
    """One rank's rows in a step that changed the model, and that rank's clock after the step."""

    step: int
    rows: list[int]
    ended: float


class Ledger(msgspec.Struct):
    """What one rank did under --kill. `weights` is its final model, or None if it was killed."""

    pid: int
    shares: list[AppliedShare]
    weights: list[float] | None


class Workspace:
    """A folder with the data set, and a file to which rank 0 adds a line after each epoch.

    Under --kill, each rank also leaves its ledger there.
    """

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._data = Path(folder, "digits.npz")
        self._reports = Path(folder, "reports.jsonl")

    def prepare(self, train: Digits, test: Digits) -> None:
        """Writes the data, so that no worker has to import scikit-learn, which is slow."""
        np.savez(self._data, *train, *test)
        self._reports.touch()

    def data(self) -> tuple[Digits, Digits]:
        with np.load(self._data, allow_pickle=False) as file:
            arrays = list(file.values())
        return Digits(*arrays[:2]), Digits(*arrays[2:])

    def add(self, report: Report) -> None:
        with self._reports.open("ab") as file:
            file.write(msgspec.json.encode(report) + b"\n")

    def reports(self) -> list[Report]:
        """Those written so far, without one that is only partly there."""
        *whole, _ = self._reports.read_bytes().split(b"\n")
        return [msgspec.json.decode(line, type=Report) for line in whole]

    def hand_in(self, ledger: Ledger) -> None:
        fate = "killed" if ledger.weights is None else "finished"
        (self._folder / f"{ledger.pid}.{fate}.ledger").write_bytes(msgspec.msgpack.encode(ledger))

    def killed_pid(self) -> int | None:
        """The process that was killed on purpose, once there is one."""
        paths = self._folder.glob("*.killed.ledger")
        return next((int(path.name.partition(".")[0]) for path in paths), None)

    def ledgers(self) -> list[Ledger]:
        """Every rank's, once all have ended."""
        paths = sorted(self._folder.glob("*.ledger"))
        return [msgspec.msgpack.decode(path.read_bytes(), type=Ledger) for path in paths]
