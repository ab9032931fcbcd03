"""What each setting means, read from the source of the class that declares it.

A meaning is a comment at the end of the field's line, the comment lines just above it, or a string
just below it.
"""

import ast
import inspect
import io
import textwrap
import tokenize
from contextlib import suppress
from functools import cache
from itertools import zip_longest

from t2i_dist.config import Section, section_of


@cache
def _declared(schema: type[Section]) -> dict[str, str]:
    source = textwrap.dedent(inspect.getsource(schema))
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {t.start[0]: t for t in tokens if t.type == tokenize.COMMENT}
    above = {line for line, token in comments.items() if token.line.lstrip().startswith("#")}
    [definition] = ast.parse(source).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for node, following in zip_longest(definition.body, definition.body[1:]):
        if not (isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)):
            continue
        first = node.lineno
        while first - 1 in above:
            first -= 1
        lines = range(first, (node.end_lineno or node.lineno) + 1)
        parts = [comments[line].string.lstrip("# ") for line in lines if line in comments]
        match following:
            case ast.Expr(ast.Constant(str(text))):
                parts.append(text)
        found[node.target.id] = " ".join(" ".join(parts).split())
    return found


def meanings(schema: type[Section], prefix: str = "") -> dict[str, str]:
    """By dotted key. A field without one has the empty text, or its base class's meaning."""
    own: dict[str, str] = {}
    for base in reversed(schema.__mro__):
        if issubclass(base, Section):
            with suppress(OSError, TypeError):  # it was made at run time, and has no source
                own |= {name: text for name, text in _declared(base).items() if text}
    found: dict[str, str] = {}
    for name in schema.model_fields:
        inner = section_of(schema, name)
        found |= (
            meanings(inner, f"{prefix}{name}.") if inner else {prefix + name: own.get(name, "")}
        )
    return found
