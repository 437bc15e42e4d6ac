"""Pins what is public. Programs are written against it: lines may be added, but never changed.

After an addition, run this file to rewrite surface.txt.
"""

import dataclasses
import enum
import importlib
import inspect
import pathlib
import pkgutil
import subprocess
import sys

import gradpool
from gradpool._cli import main

PINNED = pathlib.Path(__file__).with_name("surface.txt")


def signature(function):
    found = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in found.parameters.values()
        if parameter.name != "self"
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe_class(name, cls):
    if issubclass(cls, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in cls.__bases__)}"
        return
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    made_by_users = not any(p.startswith("_") for p in inspect.signature(cls).parameters)
    if made_by_users and cls.__name__ not in ("Deployment", "Endpoint", "Snapshot"):
        yield f"{name}{signature(cls)}"
    fields = (
        {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    )
    ours = {
        key for base in cls.__mro__ if base.__module__.startswith("gradpool") for key in vars(base)
    }
    for key in sorted(ours.difference(fields)):
        # The guards against assigning to a setting cannot be read, so they are no attributes.
        if hasattr(cls, key) and (not key.startswith("_") or key in ("__enter__", "__aenter__")):
            member = getattr(cls, key)
            awaited = "await " * inspect.iscoroutinefunction(member)
            yield f"{awaited}{name}.{key}{signature(member) if callable(member) else ''}"


def surface():
    modules = [m.name for m in pkgutil.iter_modules(gradpool.__path__) if m.name[0] != "_"]
    yield from (f"gradpool.{module}" for module in modules)
    extras = ("gradpool.ray", "gradpool.torch", "gradpool.huggingface", "gradpool.lightning")
    for path in ("gradpool", "gradpool.optim", *extras):
        module = importlib.import_module(path)
        for key in module.__all__:
            member = getattr(module, key)
            if inspect.isclass(member):
                yield from describe_class(f"{path}.{key}", member)
            elif callable(member):
                yield f"{path}.{key}{signature(member)}"
    yield from describe_class("gradpool.serve()", gradpool.serve.__annotations__["return"])
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            yield f"$ gradpool {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_the_package_shows_only_what_it_exports_and_imports_no_extra():
    check = """
import sys, gradpool
assert {n for n in vars(gradpool) if n[0] != "_"} == {*gradpool.__all__, "errors"}
assert not {"torch", "ray", "sklearn", "prometheus_client", "rich", "ml_dtypes"} & {*sys.modules}
assert not {"transformers", "accelerate", "lightning"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)


def test_a_submodule_used_without_its_import_says_so():
    check = "import gradpool; gradpool.torch"
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, timeout=60)
    assert b"add `import gradpool.torch`" in result.stderr


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
