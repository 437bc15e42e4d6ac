"""Fuzzes the parsers of frames, messages, payloads and files with atheris: `make fuzz`.

Usage: fuzz.py CORPUS_DIRECTORY [libFuzzer's flags]. Given files instead, it runs each once.
$FUZZ_TARGETS keeps only the targets whose names start with one of its words, as "journal".
"""

import gc
import logging
import os
import pathlib
import random
import sys
import types

import atheris

from support import fuzzing


def instrument():
    """Function by function, since an editable install's importer bypasses atheris's hook."""
    for each in gc.get_objects():
        if type(each) is types.FunctionType and (each.__module__ or "").startswith("gradpool"):
            atheris.instrument_func(each)


def is_chosen(data):
    target = fuzzing.TARGETS[data[0] % len(fuzzing.TARGETS)]
    return target.__name__.startswith(tuple(os.environ.get("FUZZ_TARGETS", "").split()) or "")


def run(data):
    if data and is_chosen(data):
        fuzzing.run(data)


def mutate(data, max_size, seed):
    def mutate_bytes(piece):
        return atheris.Mutate(piece, len(piece) + 16)

    return fuzzing.mutate(data, random.Random(seed), mutate_bytes)[:max_size]


if __name__ == "__main__":
    corpus = pathlib.Path(sys.argv[1])
    if not corpus.is_file():
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(filter(is_chosen, fuzzing.seeds())):
            (corpus / f"seed-{number}").write_bytes(seed)
    logging.getLogger("gradpool").setLevel(logging.ERROR)
    fuzzing.check_seeds()
    instrument()
    atheris.Setup(sys.argv, run, custom_mutator=mutate)
    atheris.Fuzz()
