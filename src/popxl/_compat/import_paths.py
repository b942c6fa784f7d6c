"""The modules that PopXL has one of for each op, such as `popxl.ops.call`. Here they are aliases."""

import inspect
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

from popxl import ops

# Modules that are not named after a function, with a function that each of them holds.
_NAMED_OTHERWISE = {
    ops: {
        "negative_log_likelihood": "nll_loss",
        "random_seed": "split_random_seed",
        "code_copy": "remote_code_load",
    },
    ops.collectives: {},
    ops.var_updates: {},
}


def code_copy(*args: Any, **kwargs: Any) -> NoReturn:
    """Copying code between kinds of memory was never implemented."""
    raise NotImplementedError("code_copy is not supported; use ops.remote_code_load.")


def _alias(package: ModuleType, name: str, function: str) -> ModuleType:
    """A module that offers what the home of `function` does, and then what `package` does."""

    path = f"{package.__name__}.{name}"

    def find(attribute: str) -> Any:
        if not attribute.startswith("__"):
            for module in (inspect.getmodule(getattr(package, function)), package):
                if hasattr(module, attribute):
                    return getattr(module, attribute)
        raise AttributeError(f"module {path!r} has no attribute {attribute!r}")

    alias = module_from_spec(ModuleSpec(path, None))
    vars(alias)["__getattr__"] = find
    return sys.modules.setdefault(path, alias)


def install() -> None:
    """Make the aliases importable. Where a function has the same name, it stays the attribute."""
    for package, named_otherwise in _NAMED_OTHERWISE.items():
        for name, member in list(vars(package).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                _alias(package, name, name)
                _alias(package, name.rstrip("_"), name)
        for name, function in named_otherwise.items():
            vars(package).setdefault(name, _alias(package, name, function))
    vars(sys.modules["popxl.ops.code_copy"]).update(code_copy=code_copy)
