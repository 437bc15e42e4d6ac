"""Nothing passed to the compiled module crashes the interpreter.

Run as a script, this file is the child process that takes the risk.
"""

import contextlib
import faulthandler
import gc
import subprocess
import sys

import numpy as np
import pytest

from gradpool import _native
from gradpool._tensors.layout import Layout

CLASSES = [each for each in vars(_native).values() if isinstance(each, type)]


def scene(length=40):
    """A sound instance of each of the core's classes, by name."""
    model = [np.ones(length, np.float32), np.ones((2, length), np.float16), np.array(1)]
    layout, _ = Layout.of(model)
    tensors = layout.write(model, "{}").tensors
    store, rule = _native.Store(tensors, 0, False), _native.Rule(1, 0.1, momentum=0.9)
    return {
        "Layout": layout.native,
        "Tensors": tensors,
        "Store": store,
        "Pinned": store.pin(None),
        "Region": _native.Region.allocate(layout.nbytes),
        "Rule": rule,
        "Rules": _native.Rules([rule], [0, 0, 0]),
        "OptimizerState": _native.OptimizerState(layout.native),
        "Accumulator": _native.Accumulator(layout.native),
    }


def sound_calls():
    """Calls that work, as (function, *arguments), with `self` among the arguments."""
    n, made = _native, scene()
    layout, tensors, store = made["Layout"], made["Tensors"], made["Store"]
    rules, state, accumulator = made["Rules"], made["OptimizerState"], made["Accumulator"]
    terms = ((tensors, 1.0, 1.0),)
    rows = (0, 1, np.array([0, 5]), np.ones((2, 8), np.float32))  # both cut by the tensor's ends
    with_rows = ((layout.empty([]), 1.0, 1.0, (rows,)), (tensors, 1.0, 1.0, ()))
    return [
        (n.Layout, [(np.dtype("f4"), 0, (2, 3), False)]),
        (n.Layout.packed_bytes, layout, [0, 2]),
        (
            n.Layout.bind,
            layout,
            tensors.arrays(),
            [0, 1, 2],
            lambda value: value,
            lambda _, value: value,
            True,
        ),
        (n.Layout.empty, layout, [1]),
        (n.Layout.packed, layout, made["Region"], [0, 1]),
        (n.Region.allocate, 10),
        (n.Tensors.copy_to, made["Pinned"], tensors, True),
        (n.Tensors.crosses, tensors, tensors),
        (n.in_planes, layout, (made["Region"],), [0, 0], [0, 2], None),
        (n.Store, tensors, 0, False),
        (n.Store.pin, store, [1]),
        (n.Store.overwrite, store, tensors),
        (n.Store.trim, store, 0),
        (n.Rule, 2, 0.1),
        (n.Rules, [made["Rule"]], [0, 0]),
        (n.OptimizerState, layout),
        (n.Accumulator, layout),
        (n.Accumulator.add, accumulator, tensors, 1.0, 1.0),
        (n.commit, store, terms, accumulator, rules, state, False, 1.0, None),
        (n.commit, store, terms, None, rules, state, True, 1.0, 0.5),
        (n.commit_rows, store, with_rows, None, rules, state, 1.0, 0.5),
        (n.commit_rows, store, with_rows[:1], accumulator, rules, state, None, None),
        (n.take_rows, made["Pinned"], rows),
        (n.sum_rows, *rows[2:]),
        (n.apply, layout, terms, True, (tensors,), rules, state, 1.0),
        (n.OptimizerState.record, state, 0),
        (n.OptimizerState.array, state, 0, 0),
        (n.OptimizerState.conflict, state, rules, [0]),
        (n.OptimizerState.set_record, state, 0, 1, 1, 1),
        (n.fold_for_crc32, bytes(200), 0),
        (n.select_simd, "baseline"),
    ]


def oddities():
    smaller = scene(length=1)
    return [
        *(None, -1, 0, 3, 255, 2**32 - 1, 2**63, 2**64, -1e308, np.nan, "text", b"bytes", object()),
        *([], (), [9], [1, 0], [2**32 - 1] * 3, [None] * 3, bytearray(1), np.dtype(object)),
        *(np.ones(1), np.ones(1000)[::-1], np.array([None] * 40)),
        *smaller.values(),
        smaller["Store"].pin([]),
        _native.Rules([smaller["Rule"]], [0]),
        *(cls.__new__(cls) for cls in CLASSES),
    ]


def spoiled(value, odd):
    """Copies of nested arguments, each with one part replaced by `odd`."""
    for i, part in enumerate(value if isinstance(value, list | tuple) else ()):
        for replacement in (odd, *spoiled(part, odd)):
            yield type(value)([*value[:i], replacement, *value[i + 1 :]])


def attempt(function, *arguments):
    """Calls a function, and reads all the memory of any tensors it returns."""
    with contextlib.suppress(Exception):
        result = function(*arguments)
        if isinstance(result, _native.Tensors):
            for part in (*result.arrays(), *result.segments()):
                np.asarray(part).copy()


def call_with_odd_arguments():
    calls = sound_calls()
    for function, *arguments in calls:
        function(*arguments)
    for odd in oddities():
        for function, *arguments in calls:
            for variant in spoiled(arguments, odd):
                attempt(function, *variant)


def call_with_odd_selves():
    for odd in oddities():
        attempt(memoryview, odd)
        for cls in CLASSES:
            for name, member in vars(cls).items():
                function = member.fget if isinstance(member, property) else getattr(cls, name)
                if name in ("__len__", "__init__") or not name.startswith("_"):
                    for others in range(5):
                        attempt(function, odd, *[None] * others)


@pytest.mark.parametrize("abuse", [call_with_odd_arguments, call_with_odd_selves])
def test_bad_calls_never_crash(abuse):
    child = subprocess.run(
        [sys.executable, "-P", __file__, abuse.__name__],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert child.returncode == 0, child.stderr


def test_arrays_outlive_everything_they_came_from():
    made = scene()
    made["OptimizerState"].set_record(0, 1, 1, 1)
    pinned, state = made["Pinned"].arrays()[0], made["OptimizerState"].array(0, 0)
    packed = made["Layout"].packed(made["Region"], None).arrays()[0]
    del made
    gc.collect()
    assert (pinned.sum(), state.sum(), packed.sum()) == (40, 0, 0)


def test_a_pinned_array_cannot_be_made_writable():
    with pytest.raises(ValueError, match="WRITEABLE"):
        scene()["Pinned"].arrays()[0].flags.writeable = True


def test_a_buffer_cannot_be_resized_under_its_tensors():
    buffer = bytearray(1000)
    tensors = scene()["Layout"].packed(buffer, None)
    with pytest.raises(BufferError):
        buffer.clear()
    assert tensors.first_refused() is None


def test_a_list_may_shrink_while_it_is_bound():
    made = scene()
    objects = ["first", "second", "third"]

    def convert(index, _):
        objects.clear()
        return made["Tensors"].arrays()[index]

    with pytest.raises(IndexError):
        made["Layout"].bind(objects, None, lambda value: value, convert, False)


if __name__ == "__main__":
    faulthandler.enable()
    globals()[sys.argv[1]]()
