"""Files, folders and hub data sets, read one row at a time.

JSON and CSV go through the standard library and not through `datasets`, which guesses a type for each column (the
answer 073 becomes 73) and cannot say on which line a file is broken.
"""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet

from nanogrpo.errors import UserError

Row = dict[str, Any]
PlacedRows = Iterator[tuple[str, Row]]  # each row with its place, such as "math.csv, line 7"

MAX_ROW_CHARS = 2**24
MAX_JSON_CHARS = 2**28  # a JSON array is held whole; the other formats are streamed
MAX_DETECTED_BYTES = 2**27  # a larger file is read as UTF-8, unless its source names an encoding
# Those in which people save tables. Of its others, chardet takes ½ for Latin-9's œ, and LaTeX's ~{ for HZ.
ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp932 euc-jp gb18030 big5 cp949 cp874
    cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 iso8859-2 koi8-r""".split()
MIN_CONFIDENCE = 0.06  # one line of words gets just over this, and a few stray signs get less


def fold(column: str) -> str:
    """A column's name without the differences that people do not mean: "Ground Truth " is ground_truth."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def read_source(
    location: str, options: dict[str, str], evaluation: bool, known_columns: Collection[str], notes: list[str]
) -> PlacedRows:
    """The rows of a source. `known_columns`, those of prompts and answers, tell a CSV header from a title above it.

    What is passed over, or read in one of several ways, is added to `notes`.
    """
    path = Path(location).expanduser()
    if path.is_file():
        if "split" in options or "subset" in options:
            raise UserError(f"{location} is a single file, so it has no split or subset. Leave that option out.")
        yield from _file(path, options, known_columns, notes)
    elif path.is_dir() and not _is_data_set(path):
        for file in choose_files(path, options, evaluation, notes):
            yield from _file(file, options, known_columns, notes)
    elif path.is_dir() or _is_hub_name(location):
        yield from _data_set(str(path), options, evaluation, notes)
    else:
        raise UserError(f"there is no file or folder {location}. Give a path, a hub owner/name, countdown or addition.")


def _is_hub_name(location: str) -> bool:
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", location)
    is_file = DATA_FILE.search(location) or re.search(r"\.(txt|xlsx?|arrow|zip)$", location)
    return match is not None and not is_file and not Path(match[1]).exists()


def _is_data_set(folder: Path) -> bool:
    """Whether this is the work of save_to_disk, or a copy of a hub repository with its card."""
    card = folder / "README.md"
    return _is_saved(folder) or (card.is_file() and card.read_bytes().startswith(b"---"))


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def _data_set(location: str, options: dict[str, str], evaluation: bool, notes: list[str]) -> PlacedRows:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        if _is_saved(Path(location)):
            loaded = datasets.load_from_disk(str(Path(location, options.get("subset", ""))))
        else:
            loaded = datasets.load_dataset(location, options.get("subset"))
    except Exception as error:  # the library has many kinds, from the network, the card and the files
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        raise UserError(f"cannot load the data set {location}: {cause} Check the name and ,subset=NAME.") from error
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    split = choose_split(location, splits, options, evaluation)
    if len(splits) > 1:
        notes.append(f"splits not used: {listing([name for name in splits if name != split])}")
    rows = splits[split]
    if rows.info.builder_name == "csv" and not _is_saved(Path(location)):  # the library has guessed each column's type
        as_text = datasets.Features(dict.fromkeys(rows.column_names, datasets.Value("string")))
        texts = datasets.load_dataset(location, options.get("subset"), split=split, features=as_text)
        rows = map(_with_lost_digits, rows, texts)
    for number, row in enumerate(rows, 1):
        yield f"{location}, {split} row {number}", row


def _with_lost_digits(row: Row, texts: Row) -> Row:
    """As numbers, 073 would lose its zero, and a very long one its end."""
    return row | {column: text for column, text in texts.items() if re.fullmatch(r"0\d+|-?\d{16,}", text or "")}


def _file(path: Path, options: dict[str, str], known_columns: Collection[str], notes: list[str]) -> PlacedRows:
    match = DATA_FILE.search(path.name)
    if match is None:
        raise UserError(f"{path} is not a .parquet, .jsonl, .json, .csv or .tsv file. Save it as one of those.")
    kind = match[1].lower()
    try:
        if kind == "parquet":
            yield from _parquet(path)
            return
        file = TextFile(path, options.get("encoding") or _encoding(path))
        if file.encoding not in ("ascii", "utf-8", "utf-8-sig") and "encoding" not in options:
            notes.append(f"{path.name} is read as {file.encoding}. If its text looks wrong, add ,encoding=NAME.")
        if kind in ("csv", "tsv"):
            yield from _csv(file, known_columns, "decimal" in options, notes)
        else:
            yield from _json(file, kind, known_columns)
    except UnicodeError as error:
        raise UserError(f"cannot read {path}: {error}. Save it as UTF-8, or add ,encoding=NAME.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}. Check that the file is whole and readable.") from error


def _parquet(path: Path) -> PlacedRows:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error} Download or write it again.") from error


def _open(path: Path, mode: str, **options: Any) -> Any:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _encoding(path: Path) -> str:
    with _open(path, "rb") as file:
        content = file.read(MAX_DETECTED_BYTES + 1)
    if len(content) > MAX_DETECTED_BYTES:
        return "utf-8"
    guess = chardet.detect(content, max_bytes=MAX_DETECTED_BYTES, compat_names=False, include_encodings=ENCODINGS)
    if guess["encoding"] and guess["confidence"] >= MIN_CONFIDENCE and not _is_misjudged(content, guess["encoding"]):
        return guess["encoding"]
    for _ in TextFile(path, "utf-8").lines():  # to name the line of a bad byte
        pass
    raise UserError(f"cannot tell the encoding of {path}. After the source, add ,encoding=NAME, such as utf-8.")


def _is_misjudged(content: bytes, encoding: str) -> bool:
    """chardet is sure that English in UTF-8 is Windows-1252, once it holds one stray byte."""
    if encoding.startswith(("utf", "ascii")):
        return False
    text = content.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    return beyond_ascii > 0 and text.count("\ufffd") <= beyond_ascii / 2


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def lines(self, limit: int = MAX_ROW_CHARS) -> Iterator[str]:
        with _open(self.path, "rt", encoding=self.encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                place = f"{self.path}, line {number}"
                if len(line) > limit:
                    raise UserError(f"{place}: over the limit of {limit:,} characters. Shorten or remove it.")
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    fix = "Save it as UTF-8, or add ,encoding=NAME."
                    raise UserError(f"{place}: a byte is not {self.encoding}. {fix}")
                if "\0" in line:
                    raise UserError(f"{place}: holds a NUL character. Remove it, or save the file as UTF-8.")
                yield line.lstrip("\ufeff")  # files joined with cat have a byte-order mark in the middle


def _json(file: TextFile, kind: str, known_columns: Collection[str]) -> PlacedRows:
    """Either suffix is found on either format, so the first lines decide."""
    limit = MAX_JSON_CHARS if kind == "json" else MAX_ROW_CHARS
    start = list(islice(filter(None, map(str.strip, file.lines(limit))), 2))
    one_per_line = len(start) == 2 and start[0].startswith("{") and start[0].endswith("}") and start[1][0] not in ",]}"
    if start and not one_per_line and (kind == "json" or start[0] == "{" or start[0].startswith("[")):
        yield from _json_document(file, limit, known_columns)
        return
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield _object(f"{file.path}, line {number}", _decode(file.path, line.rstrip(), number))


def _json_document(file: TextFile, line_limit: int, known_columns: Collection[str]) -> PlacedRows:
    path = file.path
    lines = []
    size = 0
    for line in file.lines(line_limit):
        lines.append(line)
        if (size := size + len(line)) > MAX_JSON_CHARS:
            raise UserError(f"{path} is over the limit of {MAX_JSON_CHARS:,} characters for JSON. Save it as JSONL.")
    rows = _decode(path, "".join(lines), 1)
    if isinstance(rows, dict):
        rows = _rows_of_object(rows, known_columns)
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield _object(f"{path}, row {number}", row)


def _rows_of_object(document: dict[str, Any], known_columns: Collection[str]) -> list[Any]:
    """It holds an array of rows, is one of pandas' layouts, or is a single row."""
    lists = [value for value in document.values() if isinstance(value, list) and value]
    tables = [value for value in lists if isinstance(value[0], dict) and not {"role", "from"} & set(value[0])]
    objects = [value for value in document.values() if isinstance(value, dict)]
    if len(objects) == len(document) > 0:
        by_index = all(label.isdigit() for value in objects for label in value)
        if by_index or any(fold(name) in known_columns for name in document):  # columns, each by the rows' labels
            labels = dict.fromkeys(label for value in objects for label in value)
            return [{name: column.get(label) for name, column in document.items()} for label in labels]
        return objects
    if {"columns", "data"} <= document.keys() and len(lists) == len(document) and not tables:
        return [dict(zip(map(str, document["columns"]), cells)) for cells in document["data"] if type(cells) is list]
    if len(tables) == 1:
        return tables[0]
    if len(lists) == len(document) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, cells)) for cells in zip(*lists)]
    return [document]


def _decode(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise UserError(f"{place}: not valid JSON ({error.msg}: column {error.colno}). Fix or remove it.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line}: nested too deeply, or a number is too long. Remove it.") from None


def _object(place: str, row: Any) -> tuple[str, Row]:
    if not isinstance(row, dict):
        raise UserError(f'{place}: a row must be a JSON object, such as {{"prompt": "...", "answer": "..."}}.')
    return place, row


def _csv(file: TextFile, known_columns: Collection[str], decimal_is_given: bool, notes: list[str]) -> PlacedRows:
    path = file.path
    csv.field_size_limit(MAX_ROW_CHARS)
    skipped, delimiter = _find_header(list(islice(file.lines(), 20)), known_columns)
    if skipped:
        notes.append(f"{path.name}: the header is taken to be on line {skipped + 1}, and nothing above it is used")
    reader = csv.reader(islice(file.lines(), skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}, line {skipped + 1}"
    try:
        header = [name.strip() for name in next(reader, [])]
        names = [fold(name) for name in header if name]
        if len(set(names)) < len(names):
            raise UserError(f"{place}: two columns have the same name. Rename one.")
        place = f"{path}, line {skipped + reader.line_num + 1}"
        for cells in reader:
            cells = [cell.strip() if "\n" not in cell else cell for cell in cells]
            if any(cells) and cells != header:
                if any(cells[len(header) :]) or any(header[len(cells) :]):
                    counts = f"{len(cells)} cells under {len(header)} columns"
                    raise UserError(f"{place}: {counts}. Put quotes around text that holds {delimiter!r} or a newline.")
                row = {name: cell for name, cell in zip(header, cells) if name}
                for name, cell in row.items() if delimiter == ";" and not decimal_is_given else ():
                    # Spreadsheets that part cells with semicolons write 0.5 as 0,5.
                    if re.fullmatch(r"-?[\d.]+,\d+", cell) and fold(name) in known_columns:
                        raise ambiguous_comma(place, name, cell)
                yield place, row
            place = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f"{place}: not valid CSV ({error}). Check the quotes in this row.") from None


def ambiguous_comma(place: str, column: str, cell: str) -> UserError:
    return UserError(
        f"{place}: the {column} {cell} can be read in several ways. After the source, add ,decimal=comma if 0,5 is a "
        "half, or ,decimal=point if a comma parts thousands or the items of a list."
    )


def _find_header(lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter."""
    guesses = []
    for number, line in enumerate(lines):
        delimiter = max(",;\t|", key=line.count)
        names = [fold(cell.strip().strip('"')) for cell in line.split(delimiter)]
        if any(names) and not line.startswith("sep="):
            guesses.append((not any(name in known_columns for name in names), number, delimiter))
    return min(guesses)[1:] if guesses else (0, ",")


# Which files of a folder make up the split that was asked for.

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
