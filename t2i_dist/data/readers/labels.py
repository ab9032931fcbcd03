"""From labels as they are written to indices into a list of class names."""

import re
from collections.abc import Collection, Iterable, Sequence

from t2i_dist.data.readers.files import File, read_text
from t2i_dist.data.readers.source import writable
from t2i_dist.errors import UserError

# Hugging Face marks an unlabelled sample with -1.
UNLABELLED = ("", "-1")
HEADING = re.compile(r"(class|label|category)?[ _]?(names?|e?s)?:?|# .*", re.IGNORECASE)


def read_classes(path: File) -> tuple[str, ...]:
    """One name a line, in the order of the labels. Lines may start with their label."""
    names = [name for line in read_text(path).split("\n") if (name := line.strip())]
    if not names or HEADING.fullmatch(names[0]):
        problem = f"starts with the heading {names[0]!r}" if names else "is empty"
        raise UserError(f"{path} {problem}. Write only class names, one a line, from label 0 on.")
    numbered = [re.fullmatch(rf"{i}[\s,;:.]+(.+)", name) for i, name in enumerate(names)]
    return tuple(match[1] for match in numbered if match) if all(numbered) else tuple(names)


class Labels:
    """Numbers index the given names. Without any, the labels seen are their own names."""

    def __init__(self, seen: Iterable[str], names: Sequence[str] = ()) -> None:
        labels = sorted(set(seen).difference(UNLABELLED), key=_natural)
        self.names = tuple(map(writable, names or labels)) if labels else ()
        self._indices = {name: index for index, name in enumerate(names or labels)}
        self._numbered = bool(names) and all(0 <= _number(text) < len(names) for text in labels)
        for label in reversed(labels):
            self.index(label)

    @classmethod
    def numbered(cls, seen: Collection[int], names: Sequence[str]) -> tuple[str, ...]:
        """The classes of labels that are already indices. Without names, they are the numbers."""
        digits = [str(number) for number in range(max(seen, default=0) + 1)]
        return cls(map(str, seen), names or digits).names

    def index(self, label: str) -> int | None:
        if label in UNLABELLED or not self.names:
            return None
        index = _number(label) if self._numbered else self._indices.get(label, -1)
        if not 0 <= index < len(self.names):
            raise UserError(
                f"The label {label[:100]!r} is not among the {len(self.names)} classes. "
                "Give --classes a file that names all of them, one a line, from label 0 on."
            )
        return index


def _number(label: str) -> int:
    """-1 for a word. pandas writes 3 as 3.0 in a column with gaps."""
    match = re.fullmatch(r"([0-9]{1,18})(\.0+)?", label)
    return int(match[1]) if match else -1


def _natural(label: str) -> tuple[int, str]:
    return _number(label), label
