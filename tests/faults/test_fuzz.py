"""The fuzz targets, on mutations drawn from fixed seeds."""

import random

import pytest

import gradpool as gp
from gradpool._protocol import messages as protocol
from gradpool._update.optimizers import OptimizerMap
from support import fuzzing

MUTATIONS = {
    "stranger": 300,
    "stream": 400,
    "requests": 1500,
    "worker": 600,
    "token": 3000,
    "changes": 2000,
    "sparse": 2000,
    "means": 500,
    "checkpoint_parts": 800,
    "journal_entries": 800,
}


def test_the_seeds_pass_the_check_that_make_fuzz_starts_with():
    fuzzing.check_seeds()


@pytest.mark.parametrize("target", fuzzing.TARGETS, ids=lambda target: target.__name__)
def test_mutated_input_is_accepted_or_cleanly_refused(target):
    generator = random.Random(5)

    def mutate_bytes(data):
        start = generator.randint(0, len(data))
        removed, added = generator.choice([(1, 1), (1, 1), (4, 4), (1, 0), (0, 4), (len(data), 0)])
        return data[:start] + generator.randbytes(added) + data[start + removed :]

    seeds = [seed for seed in fuzzing.seeds() if fuzzing.TARGETS[seed[0]] is target]
    outcomes = []
    for _ in range(MUTATIONS.get(target.__name__, 100)):
        data = generator.choice(seeds)
        for _ in range(generator.randint(1, 3)):
            data = fuzzing.mutate(data, generator, mutate_bytes)
        outcomes.append(fuzzing.run(data))
    fuzzing.check_reach({target: outcomes})


@pytest.mark.parametrize("variant", range(len(fuzzing.SETTINGS)))
def test_parameters_that_name_an_optimizer_cannot_leave_a_round_unclosable(variant):
    adam = OptimizerMap([gp.optim.Adam()]).encoded
    script = [
        protocol.Contribute(1, False, None, None, 0, adam),
        protocol.Force(2),
        protocol.Contribute(3, True, None, None, 1, adam),  # stepped by the server's own optimizer
    ]
    fuzzing.requests(variant, [part for each in script for part in (protocol.encode(each), b"")])
