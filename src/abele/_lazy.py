"""Public names that are imported on first use."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def importer_for(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for a package, which makes the imports that it lists for type checkers."""

    def import_name(name: str) -> Any:
        module = sys.modules[package]
        if name in module.__all__:
            for statement in ast.walk(ast.parse(inspect.getsource(module))):
                if isinstance(statement, ast.ImportFrom) and any(a.name == name for a in statement.names):
                    setattr(module, name, getattr(importlib.import_module(str(statement.module)), name))
                    return getattr(module, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return import_name
