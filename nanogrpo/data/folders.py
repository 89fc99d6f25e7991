"""Which files of a folder make up the split that was asked for."""

import re
from collections.abc import Collection
from pathlib import Path

from nanogrpo.errors import UserError

DATA_FILE = re.compile(r"\.(parquet|(?:jsonl|ndjson|json|csv|tsv)(?=\.gz$|$))(?:\.gz)?$", re.IGNORECASE)
SPLIT_IN_PATH = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
EVALUATION_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
AFTER_A_SPLIT = {"of", "set", "data", "split", "part"}  # any other word makes a topic of it, as in test_prep


def choose_split(location: str, splits: Collection[str], options: dict[str, str], evaluation: bool) -> str:
    usual = [*(EVALUATION_SPLITS if evaluation else ["train"]), *(splits if len(splits) == 1 else [])]
    wanted = [options["split"]] if "split" in options else usual
    for split in wanted:
        if split in splits:
            return split
    raise UserError(f"{location} has no split {wanted[0]} (it has: {', '.join(splits)}). Choose one with ,split=NAME.")


def choose_files(folder: Path, options: dict[str, str], evaluation: bool, notes: list[str]) -> list[Path]:
    """Every file that is left out is named in `notes`."""
    folder /= options.get("subset", "")
    inside = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    files = [file for file in inside if not any(part.startswith(".") for part in file.parts)]
    tables = [file for file in files if DATA_FILE.search(file.name)]
    if not tables:
        raise UserError(f"{folder} holds no Parquet, JSONL, JSON or CSV file. Check the path.")
    chosen = tables if options.get("split") == "all" else _split(folder, tables, options, evaluation)
    by_stem = {_stem(file): file for file in chosen}  # train.csv beside train.parquet is a copy of it
    used = set(by_stem.values())
    if unused := [str(file) for file in files if file not in used]:
        notes.append(f"files not used: {listing(unused)}")
    return [folder / file for file in chosen if file in used]


def _split(folder: Path, tables: list[Path], options: dict[str, str], evaluation: bool) -> list[Path]:
    splits: dict[str, list[Path]] = {}
    unnamed = []
    doubtful = []
    for file in tables:
        stem = _stem(file).lower()
        named = list(SPLIT_IN_PATH.finditer(stem))
        splits.setdefault(named[-1][0] if named else "train", []).append(file)
        if not named:
            unnamed.append(file)
        elif set(re.findall("[a-z]{2,}", stem[named[-1].end() :].partition("/")[0])) - AFTER_A_SPLIT:
            doubtful.append(str(file))
    if doubtful and unnamed == splits.get("train") and "split" not in options and not evaluation:
        raise UserError(
            f"in {folder}, the names {listing(doubtful)} may mean a held-out split or a topic. "
            "Add ,split=train to leave those files out, or ,split=all to train on every file."
        )
    return splits[choose_split(str(folder), splits, options, evaluation)]


def is_arrow(location: str) -> bool:
    """Parquet is, and so is whatever `datasets` reads."""
    suffix = DATA_FILE.search(location)
    return suffix is None or suffix[1].lower() == "parquet"


def _stem(file: Path) -> str:
    return DATA_FILE.sub("", str(file))


def listing(names: Collection[str], most: int = 20) -> str:
    """On one line, whatever the names hold."""
    shown = [" ".join(name.split())[:80] for name in list(names)[:most]]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")
