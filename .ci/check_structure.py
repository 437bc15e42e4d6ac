"""Checks the rules on the package's shape that the import contracts cannot state.

1. No package uses another's private members, or imports its underscore names. A package is a folder
   or a module directly under gradpool/. A subclass may use what it inherits, through `self`.
2. At most three class names are defined more than once.
3. No private module lies loose at the root, but for the compiled one.
4. Every new torch tensor is given its device, or it would follow `torch.set_default_device`.

Usage: check_structure.py [FOLDER], which is python/gradpool by default.
"""

import ast
import collections
import re
import sys
from collections.abc import Iterator
from pathlib import Path

MOST_REPEATED_CLASS_NAMES = 3
# Members of torch's own classes that gradpool reads. Ours may happen to have these names too.
TORCH_MEMBERS = {"_buffers", "_indices", "_modules", "_parameters", "_values", "_version"}
TORCH_FACTORY = re.compile(
    r"torch\.(arange|as_tensor|asarray|empty|empty_strided|eye|full|linspace|ones|rand|randint"
    r"|randn|randperm|scalar_tensor|sparse_\w+_tensor|tensor|zeros)"
)


class Module:
    """One source file, and the package that it belongs to."""

    def __init__(self, path: Path, root: Path) -> None:
        self.path = path
        self.parts = path.relative_to(root).with_suffix("").parts
        self.package = self.parts[0]
        self.tree = ast.parse(path.read_text(), path)
        self.classes = [n.name for n in ast.walk(self.tree) if isinstance(n, ast.ClassDef)]


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def is_self(node: ast.expr) -> bool:
    return ast.unparse(node) in ("self", "cls", "super()", "type(self)")


def defined_members(module: Module) -> Iterator[str]:
    """The names that a module gives to its own attributes, and to those of its classes."""
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if is_self(node.value):
                yield node.attr
        elif isinstance(node, ast.Module | ast.ClassDef):
            for statement in node.body:
                match statement:
                    case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                        yield statement.name
                    case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                        yield name


def used_members(node: ast.AST, types: dict[str, str]) -> Iterator[tuple[int, str, str]]:
    """Each private member used other than through `self`: its line, its name and what it is from.

    That last is an argument's annotation if there is one, and otherwise the expression itself.
    """
    match node:
        case ast.FunctionDef(args=arguments) | ast.AsyncFunctionDef(args=arguments):
            annotated = [a for a in ast.walk(arguments) if isinstance(a, ast.arg) and a.annotation]
            types = types | {a.arg: ast.unparse(a.annotation).strip("'") for a in annotated}
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr" | "setattr" | "hasattr"), [owner, ast.Constant(name), *_]
        ) if is_private(name) and not is_self(owner):
            yield node.lineno, name, types.get(ast.unparse(owner), ast.unparse(owner))
    for child in ast.iter_child_nodes(node):
        yield from used_members(child, types)


def imported_paths(module: Module) -> Iterator[tuple[int, tuple[str, ...]]]:
    """What a module imports from gradpool: each line, and the dotted path below gradpool."""
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Import):
            paths = [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = ("gradpool", *module.parts)[: -node.level] if node.level else ()
            source = node.module.split(".") if node.module else ()
            paths = [(*base, *source, alias.name) for alias in node.names]
        else:
            continue
        yield from ((node.lineno, path[1:]) for path in paths if path[0] == "gradpool")


def trespasses(modules: list[Module]) -> Iterator[str]:
    """Each use of a private name that another package defines.

    Members are known by name alone, so where two packages define one name, a use is allowed only
    on one of this package's classes, or on an argument that is annotated with one.
    """
    owners, classes = collections.defaultdict(set), collections.defaultdict(set)
    for module in modules:
        classes[module.package].update(module.classes)
        for name in defined_members(module):
            owners[name].add(module.package)
    for module in modules:
        bounds = dict(re.findall(r'TypeVar\("(\w+)", bound="?(\w+)', module.path.read_text()))
        for line, name, source in used_members(module.tree, {}):
            own = bounds.get(source, source) in classes[module.package]
            own |= module.package in ("torch", "_tensors") and name in TORCH_MEMBERS
            if not own and (others := owners[name] - {module.package}):
                yield f"{module.path}:{line}: {name} is private to {' or '.join(sorted(others))}"
        for line, path in imported_paths(module):
            if path[:1] != (module.package,) and any(map(is_private, path[1:])):
                yield f"{module.path}:{line}: {'.'.join(path[1:])} is private to {path[0]}"


def repeated_classes(modules: list[Module]) -> Iterator[str]:
    """Leading underscores do not make a name different."""
    places = collections.defaultdict(list)
    for module in modules:
        for name in module.classes:
            places[name.lstrip("_")].append(str(module.path))
    repeated = {name: paths for name, paths in places.items() if len(paths) > 1}
    if len(repeated) > MOST_REPEATED_CLASS_NAMES:
        for name, paths in repeated.items():
            yield f"class {name} is defined in {' and '.join(paths)}"


def loose_modules(modules: list[Module]) -> Iterator[str]:
    for module in modules:
        if len(module.parts) == 1 and is_private(module.package):
            yield f"{module.path}: a private module belongs in a package"


def tensors_without_a_device(modules: list[Module]) -> Iterator[str]:
    for module in modules:
        for node in ast.walk(module.tree):
            if (
                isinstance(node, ast.Call)
                and TORCH_FACTORY.fullmatch(name := ast.unparse(node.func))
                and not any(keyword.arg == "device" for keyword in node.keywords)
            ):
                yield f"{module.path}:{node.lineno}: {name} needs device="


def main(root: Path) -> int:
    modules = [Module(path, root) for path in sorted(root.rglob("*.py"))]
    checks = trespasses, repeated_classes, loose_modules, tensors_without_a_device
    problems = [problem for check in checks for problem in check(modules)]
    print(*problems, f"{len(modules)} modules, {len(problems)} problems", sep="\n")
    return 1 if problems or not modules else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "python/gradpool")))
