"""Finds what file.py:name or package.module:name means, and remembers the source of all that was imported."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import zlib
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from nanogrpo.environment import frozen_source
from nanogrpo.errors import UserError, is_library
from nanogrpo.redaction import hide_environment, redact


def find_function(place: str, name: str) -> Callable[..., Any]:
    if not name.isidentifier():
        raise UserError(f"{place}:{name} names no function. Write file.py:function, and a comma before each option.")
    is_module = all(part.isidentifier() for part in place.split(".")) and not place.endswith(".py")
    try:
        module = _import_module(place) if is_module else _import_file(Path(os.path.abspath(os.path.expanduser(place))))
        function = getattr(module, name, None)  # a lazy module imports more here
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {place}: {explain(error)}") from error
    if not callable(function):
        has = [key for key, value in vars(module).items() if inspect.isfunction(value) and key[0] != "_"]
        raise UserError(
            f"{place} has no function {name!r} (it has: {', '.join(has) or 'none'}). Name one after the colon."
        )
    return function


def _import_module(name: str) -> ModuleType:
    sys.path.append(os.getcwd())
    return importlib.import_module(name)


@cache
def _import_file(path: Path) -> ModuleType:
    """Under its own name where that is free, so that a process which it spawns can import it too."""
    try:
        source = SourceFileLoader("", "").get_data(str(path))
    except OSError as error:
        raise UserError(f"there is no Python file {path}. Give it as file.py:function.") from error
    top = path  # the file, or the outermost package that its relative imports need
    if dots := re.findall(rb"^[ \t]*from[ \t]+(\.+)[\w.]*[ \t]+import\b", source, re.MULTILINE):
        top = path.parents[min(max(map(len, dots)), len(path.parents)) - 1]
        while (top.parent / "__init__.py").exists() and top != top.parent:
            top = top.parent
    sys.path += [str(path.parent), str(top.parent)]  # the first, for the modules beside it
    inside = [] if top == path else [part for part in path.with_suffix("").relative_to(top).parts if part != "__init__"]
    return importlib.import_module(".".join([_importable_name(top), *inside]))


def _importable_name(top: Path) -> str:
    name = top.name.removesuffix(".py")
    found = None if "." in name or name == "__main__" else importlib.util.find_spec(name)
    if found and str(top) in [found.origin, *(found.submodule_search_locations or [])]:
        return name
    name = f"users_file_{zlib.crc32(os.fsencode(top))}"  # the same in every worker, so that a pickle can name it
    file = top / "__init__.py" if top.is_dir() else top
    spec: Any = ModuleSpec(name, None, is_package=True)
    if top.is_dir() and not file.exists():
        spec.submodule_search_locations = [str(top)]
    else:
        spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return name


def freeze_imports() -> tuple[dict[str, bytes], list[Path]]:
    """The files beside the user's own count too, since a function may import one only when it is called."""
    names = {vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)}
    files = sorted(Path(name) for name in names if name and name.endswith(".py") and not is_library(name))
    files = [file for file in files if file.is_file()]
    users_files = [file for file in files if not file.is_relative_to(Path(__file__).parents[1])]
    beside = (file for folder in {file.parent for file in users_files} for file in folder.glob("*.py"))
    sources = {}
    for file in {*files, *beside}:
        with contextlib.suppress(OSError):
            sources[str(file)] = SourceFileLoader("", "").get_data(str(file))
    frozen_source.freeze(sources)
    return sources, users_files


def explain(error: BaseException) -> str:
    """On one line, with the place where it was raised."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if not frame.filename.startswith("<")]
    frames = [frame for frame in frames if not frame.filename.startswith(os.path.dirname(__file__))]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(outgoing(error).split())[:300]}{place}"


def outgoing(value: object) -> str:
    """The text of anything that users' code has made, without keys."""
    hide_environment()  # anew, since that code may have added to it
    return redact(str(value))
