"""CSV and its relatives, as programs and spreadsheets save them and as people type them."""

import ast
import contextlib
import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator

from t2i_dist.data.readers.columns import CAPTION, IMAGE, LABEL, Columns, Row, matching
from t2i_dist.data.readers.files import IMAGE_SUFFIXES, JSON, File
from t2i_dist.data.readers.source import Options
from t2i_dist.errors import UserError

SEPARATORS = "\t,;|"
HEADER_WITHIN = 30
IMAGE_NAME = rf"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b"


def read(path: File, text: str, options: Options) -> tuple[Columns, Iterator[tuple[int, Row]]]:
    start, separator, padded, header = _header(text, options)
    columns = Columns.choose(path, header, options)
    # Flickr's `image,caption` leaves commas unquoted, which is unambiguous with two columns.
    open_ended = header[1:] == list(columns.captions) and len(header) == 2 and separator != "\t"
    swallowed_row = re.compile(rf"\n.*{IMAGE_NAME}")

    def rows() -> Iterator[tuple[int, Row]]:
        body = itertools.islice(io.StringIO(text), start, None)
        reader = csv.reader(body, delimiter=separator, skipinitialspace=padded, strict=True)
        number = start + 1

        def fault(problem: str) -> UserError:
            return UserError(
                f"{path}, line {number}, {problem}. Put double quotes around a cell that holds "
                f"{separator!r} or a quote, and write the quotes inside it twice."
            )

        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if any(map(swallowed_row.search, cells)):
                    raise fault("opens a quote that runs into the next rows")
                if len(cells) > len(header):
                    if not open_ended:
                        raise fault(f"has {len(cells)} cells, but the header has {len(header)}")
                    cells[1:] = [(separator + " " * padded).join(cells[1:])]
                if cells and [cell.strip() for cell in cells] != header:
                    row = dict(zip(header, cells, strict=False))
                    lists = {name: _captions(row.get(name, "")) for name in columns.captions}
                    yield number, {**row, **lists}
                number = start + reader.line_num + 1
        except csv.Error as error:
            raise fault(f"is incomplete or wrongly quoted ({error})") from error

    return columns, rows()


def _header(text: str, options: Options) -> tuple[int, str, bool, list[str]]:
    """The header's line number and separator, whether spaces follow that, and the names.

    It is the first line that names the most of what is needed, so titles above it do no harm.
    """
    candidates = []
    for number, line in enumerate(text[:100_000].split("\n")[:HEADER_WITHIN], 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            image = matching(names, options.image_column, IMAGE)
            words = matching(names, options.caption_column, CAPTION)
            words += matching(names, options.label_column, LABEL)
            filled = sum(map(bool, names))
            score = (min(filled, 2), bool(image) + bool(words), -number, filled)
            candidates.append((score, (number, separator, f"{separator} " in line, names)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _captions(cell: str) -> list[str]:
    """A list of captions comes as JSON or, from pandas, as a Python literal, which is not run."""
    if re.match(r"""\s*\[\s*["'\]]""", cell):
        for parse in (JSON.decode, ast.literal_eval):
            with (
                contextlib.suppress(
                    ValueError, SyntaxError, TypeError, RecursionError, MemoryError
                ),
                warnings.catch_warnings(action="ignore"),
            ):
                items = parse(cell.strip())
                if isinstance(items, list) and all(isinstance(item, str) for item in items):
                    return items
    return [cell]
