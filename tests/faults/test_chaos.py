"""The short form of `make chaos`."""

import random

import numpy as np
import pytest

from support import chaos


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "mode", ["asynchronous", "elastic, summed on arrival", "synchronous shards"]
)
def test_every_push_is_accounted_for_under_every_kind_of_fault(mode):
    generator = random.Random(1)
    repeats = 1 if "shards" in mode else 6  # a fault can cost shards a second to realign
    faults = [*chaos.WEIGHTS, *["cut", "cut", "deliver_late", "interrupt_worker"] * repeats]
    generator.shuffle(faults)
    happened, pushes = chaos.run(mode, faults, generator)
    assert set(+happened) == set(chaos.WEIGHTS)
    assert min(pushes["acknowledged"], pushes["refused"], pushes["restarted"]) > 0


@pytest.mark.timeout(300)
@pytest.mark.parametrize("mode", ["elastic, summed on arrival", "asynchronous shards"])
def test_with_a_journal_no_kill_loses_a_push_or_shows_as_a_restart(mode):
    faults = ["kill_server", "cut", "kill_server", "interrupt_worker", "stop_server", "kill_server"]
    _, pushes = chaos.run(mode, faults, random.Random(1), journal=True)
    assert pushes["acknowledged"] and pushes.keys() <= {"acknowledged", "refused", "unknown"}


@pytest.mark.parametrize(
    ("slots", "version"),
    [([0, 0], 0), ([-2, 0], 2), ([-1, -1], 2), ([0, -1], 1), ([-0.5, 0], 1)],
    ids=["lost", "doubled", "refused but applied", "swapped", "partial"],
)
def test_the_ledger_check_notices_a_wrong_model(slots, version):
    entries = {
        0: {"outcome": "acknowledged", "run": "a", "version": 1, "exact": True},
        1: {"outcome": "refused"},
    }

    def check(slots, version):
        return chaos.check(entries, [chaos.Audit("a", version, np.array(slots), None)], {}, False)

    assert check([-1, 0], 1) == {"acknowledged": 1, "refused": 1}
    with pytest.raises(AssertionError):
        check(slots, version)
