"""Users' text, made safe for each format that would otherwise run it, or choke on it."""

import re
import unicodedata

FORMULA_SIGNS = ("=", "+", "-", "@")
LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # at a row's start, these two would be arguments of the last row's \\
    "*": "{*}",
}


def one_line(text: str) -> str:
    """With a space for each line break, control character or undecodable byte."""
    unprintable = ("Cc", "Cs", "Zl", "Zp")
    return "".join(" " if unicodedata.category(sign) in unprintable else sign for sign in text)


def for_spreadsheet(text: str) -> str:
    """A leading apostrophe keeps a cell from being run as a formula, which quotes alone do not."""
    text = one_line(text)
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(FORMULA_SIGNS)
    return "'" * is_formula + text


def for_latex(text: str) -> str:
    escaped = "".join(LATEX.get(sign, sign) for sign in one_line(text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # or a pair becomes a dash or a quote


def for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", one_line(text))
