"""Captions for images that have only a label.

A model that has seen a class in many wordings learns to attend to the word that names it, and so
follows sentences that it was never shown. No phrasing says anything of a picture's looks.
"""

import random
from functools import cache
from itertools import product

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TOTAL = 2000  # phrasings for all classes together, which bounds CLIP's work
FEWEST, MOST = 8, 200  # for each class

# fmt: off
OPENINGS = (
    "", "", "", "", "a photo of", "a picture of", "an image of", "a drawing of", "a scan of",
    "a sketch of", "a close-up of", "an example of", "a sample showing", "draw", "show me",
    "generate", "please make", "create", "give me", "render", "I want", "I would like to see",
    "we need", "this is", "here is", "there is", "it looks like", "can you show", "let's have",
    "my friend chose", "the answer was", "today's pick:", "look at", "they asked for",
    "a card with", "she pointed to", "just", "now try", "what about", "label:",
)
SUBJECTS = (
    "{}", "{}", "a {}", "a {}", "the {}", "a single {}", "a typical {}", "an ordinary {}",
    "some {}", "another {}", '"{}"', "a nice {}", "your best {}", "that {}",
)
DIGIT_SUBJECTS = (
    "number {}", "the number {}", "digit {}", "the digit {}", "the numeral {}", "the figure {}",
    "a handwritten {}", "a hand-drawn {}", "the handwritten digit {}", "a written {}",
    "the symbol {}", "a scribbled {}",
)
ENDINGS = (
    "", "", "", "", "", "", "", "", ".", "!", "?", ", please", " for me", " in the middle",
    " on its own", " again", ", thanks", " and nothing else", " as usual", " from the data set",
    " if you can", " this time", " on a page", " for my class", " in any style", " right here",
    " is shown", " would do", " (centred)", ", as people know it",
)
# fmt: on


@cache
def _templates(subjects: tuple[str, ...]) -> list[tuple[str, str, str]]:
    templates = list(product(OPENINGS, subjects, ENDINGS))
    random.Random(0).shuffle(templates)
    return templates


def aliases(name: str) -> list[str]:
    """A class's name, and for a digit its other spelling."""
    for digit, word in enumerate(DIGIT_WORDS):
        if name.lower() in (str(digit), word):
            return [name, word if name.isdigit() else str(digit)]
    return [name]


def phrasings(name: str, classes: int) -> tuple[str, ...]:
    """The bare `name` first, then its wordings. Every class gets the same templates."""
    names = aliases(name)
    templates = _templates(SUBJECTS + DIGIT_SUBJECTS if len(names) > 1 else SUBJECTS)
    found = dict.fromkeys(names)
    for turn, (opening, subject, ending) in enumerate(templates):
        if len(found) == max(FEWEST, min(MOST, TOTAL // classes)):
            break
        found[f"{opening} {subject.format(names[turn % len(names)])}{ending}".strip()] = None
    return tuple(found)
