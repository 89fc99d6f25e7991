"""A worker that replaces another imports Python files as they were when the run began, whatever has been edited since.

This file's text is also a worker's first program, which runs before nanogrpo is imported. So it imports none of it.
"""

import os
import pickle
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any


def freeze(sources: dict[str, bytes]) -> None:
    """From now on, each of these paths is imported from its bytes here."""
    get_data = SourceFileLoader.get_data
    get_code = SourceFileLoader.get_code

    def frozen_data(loader: Any, path: str) -> bytes:
        return sources[path] if path in sources else get_data(loader, path)

    def frozen_code(loader: Any, name: str) -> Any:
        is_frozen = loader.path in sources
        return loader.source_to_code(sources[loader.path], loader.path) if is_frozen else get_code(loader, name)

    SourceFileLoader.get_data = frozen_data  # type: ignore[method-assign, assignment]
    SourceFileLoader.get_code = frozen_code  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    stored, *arguments = map(int, sys.argv[1:5])
    sys.path[:] = sys.argv[5:]
    with os.fdopen(stored, "rb") as file:
        freeze(pickle.load(file))
    import_module("nanogrpo.environment.worker").work(*arguments)
