"""Imports a user's file, and finds in it what `FILE.py[:NAME]` means."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Awaitable
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

modules: dict[Path, ModuleType] = {}

# What `load` has found, by the key that later requests give.
found: dict[str, Any] = {}


class Refusal(Exception):
    """Bad input, which is reported without a traceback."""


def search_in(folder: Path) -> None:
    """Imports look there first, as for a script in that folder, and in the working folder last."""
    sys.path[:] = [str(folder)] + [other for other in sys.path if other != str(folder)]
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def is_found_as(name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin) and Path(spec.origin).resolve() == path


def import_file(path: Path) -> ModuleType:
    """Under its own name if that is free, so that its siblings and `multiprocessing` get the same module."""
    sys.argv = [str(path)]
    search_in(path.parent)
    root, name = path.parent, path.stem
    while (root / "__init__.py").is_file() and root != root.parent:
        root, name = root.parent, f"{root.name}.{name}"
    if root != path.parent:
        search_in(root)
    if "." not in path.stem and is_found_as(name, path):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"{path.stem.replace('.', '_')}_{len(modules)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def unwrapped(value: Any) -> Any:
    while isinstance(value, functools.partial):
        value = value.func
    return value


def is_async(function: Callable) -> bool:
    function = unwrapped(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def signature(function: Callable) -> inspect.Signature:
    """A decorator's own, unless that takes only `*args` and `**kwargs`, which it hands on."""
    own = inspect.signature(function, follow_wrapped=False)
    kinds = [parameter.kind for parameter in own.parameters.values()]
    hands_on = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    return signature(function.__wrapped__) if hands_on and hasattr(function, "__wrapped__") else own


def parameters(function: Callable) -> dict[str, inspect.Parameter]:
    try:
        return dict(signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def takes(function: Callable, count: int) -> bool:
    """Whether it can be called with that many arguments."""
    try:
        signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def then(value: Any, finish: Callable[[Any], Any]) -> Any:
    """`finish(value)`; for an awaitable value, a coroutine that gives that."""

    async def later(awaitable: Awaitable) -> Any:
        return finish(await awaitable)

    return later(value) if inspect.isawaitable(value) else finish(value)


def is_reward(value: Any) -> bool:
    names = parameters(value)
    has_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values())
    is_named = not {"completions", "completion_ids", "images", "environments"}.isdisjoint(names)
    return not inspect.isclass(value) and (is_named or has_keywords)


def is_episode(value: Any) -> bool:
    if inspect.isclass(unwrapped(value)):
        return hasattr(unwrapped(value), "reset")
    return takes(value, 3) and any("url" in name for name in parameters(value))


def only_name(module: ModuleType, path: str, kind: str) -> str:
    """The one thing that the file defines, helpers apart, or else the one that it imports."""
    fits = is_reward if kind == "reward" else is_episode
    public = {name: value for name, value in vars(module).items() if callable(value) and not name.startswith("_")}
    own = [name for name, value in public.items() if getattr(unwrapped(value), "__module__", "") == module.__name__]
    fitting = [name for name in public if fits(public[name])]
    names = [name for name in fitting if name in own] or (fitting if len(fitting) == 1 else own or fitting)
    if not names:
        raise Refusal(f"it defines no {kind}")
    if len(names) > 1:
        raise Refusal(f"it defines {', '.join(names)}; say which, as in {path}:{names[0]}")
    return names[0]


def load(key: str, path: str, shown: str, kind: str, name: str | None = None) -> dict:
    file = Path(path).resolve()
    if file not in modules:
        modules[file] = import_file(file)
    name = name or only_name(modules[file], shown, kind)
    try:
        value = found[key] = functools.reduce(getattr, name.split("."), modules[file])
    except AttributeError:
        names = [other for other, value in vars(modules[file]).items() if callable(value) and other[0] != "_"]
        raise Refusal(f'it has no "{name}"; it has {", ".join(names) or "no function or class"}') from None
    if not callable(value):
        raise Refusal(f"{name} is a {type(value).__name__}, but must be one function or class")
    is_class = inspect.isclass(unwrapped(value))
    if kind == "reward" and is_class:
        raise Refusal(f"{name} is a class; name an instance of it, as after `reward = {name}()`")
    is_factory = is_class or takes(value, 0) and not takes(value, 3)
    if kind == "episode" and not is_factory and not takes(value, 3):
        raise Refusal(f"the agent {name} must take three arguments: row, base_url and api_key")
    return {"name": name, "is_async": is_async(value), "is_factory": is_factory}


HANDLERS = [load]
