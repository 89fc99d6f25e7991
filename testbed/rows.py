"""Data files for tests and benchmarks."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def save_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
