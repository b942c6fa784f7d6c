"""The limits between packages that import-linter cannot see, checked on the syntax of the source."""

import ast
import functools
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
POPXL = ("popxl", "popxl_addons", "popart", "popdist")


@functools.cache
def modules(*packages):
    """The nodes of each file, by its path under `src`."""
    paths = (path for package in packages for path in sorted((SOURCE / package).rglob("*.py")))
    return {p.relative_to(SOURCE).as_posix(): list(ast.walk(ast.parse(p.read_bytes()))) for p in paths}


def imported(nodes):
    """The full name of everything that is imported."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and is_own(node):
                yield node.attr


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(files):
    """The private names of PopXL that `files` use, less those that they may have defined themselves."""
    of_popxl = {name for nodes in modules(*POPXL).values() for name in defined(nodes) if is_private(name)}
    # Named tuples have these in public.
    of_popxl -= {"_replace", "_asdict", "_fields", "_make"}
    inherited = {name for nodes in files.values() for name in defined(nodes)}
    for path, nodes in files.items():
        for name in imported(nodes):
            if name.split(".")[0] in POPXL and any(map(is_private, name.split("."))):
                yield f"{path}: {name}"
        local = set(defined(nodes))
        for node in nodes:
            is_known = isinstance(node, ast.Attribute) and node.attr in of_popxl
            if is_known and node.attr not in (inherited if is_own(node) else local):
                yield f"{path}:{node.lineno}: {node.attr}"


def test_abele_uses_only_public_names_of_popxl():
    assert not list(private_uses(modules("abele")))


@pytest.mark.parametrize(
    "code",
    ["from popxl._ir.op import Op", "from popxl.ir import _ir_ids", "graph._ops", "self._module_state"],
)
def test_a_private_use_is_found(code):
    assert list(private_uses({"planted.py": list(ast.walk(ast.parse(code)))}))


def test_only_the_adapters_use_popart_objects():
    users = {
        path
        for path, nodes in modules("abele", *POPXL).items()
        if any(isinstance(node, ast.Attribute) and node.attr.startswith("_pb_") for node in nodes)
    }
    assert all(path.startswith("popxl/_compat/") for path in users), users


@pytest.mark.parametrize("module", ["unittest", "mock", "jax._src", "jaxlib"])
def test_the_product_does_not_import(module):
    files = modules("abele", "abele_kernels", *POPXL)
    assert not [
        path for path in files if any(f"{n}.".startswith(f"{module}.") for n in imported(files[path]))
    ]


def test_popxl_hides_no_circle_in_a_late_import():
    late = [
        f"{path}: {name}"
        for path, nodes in modules(*POPXL).items()
        for function in nodes
        if isinstance(function, ast.FunctionDef)
        for name in imported(ast.walk(function))
        if name.split(".")[0] in POPXL
    ]
    assert not late
