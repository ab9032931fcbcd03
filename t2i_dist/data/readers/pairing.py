"""What the names of loose files say: whose caption or mask a file is, and what a folder shows."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from t2i_dist.data.readers.files import base_name, folder_of, stem
from t2i_dist.data.readers.splits import folder_split

PICTURES = r"images?|imgs?|photos?|pictures?|pics|jpe?gs?|pngs?"
TEXTS = r"captions?|texts?|txts?|jsons?|prompts?|descriptions?|annotations?|labels?|tags?"
MASKS = r"masks?|masklabel"
# Folders with these names say what kind of file they hold, and nothing of what it shows.
KIND = re.compile(rf"(?<![a-z])({PICTURES}|{TEXTS})(?![a-z])[-_ ]?", re.IGNORECASE)
MASK_SUFFIX = re.compile(rf"[-_. ]({MASKS})$", re.IGNORECASE)
MASK_FOLDER = re.compile(rf"(?<![^/])({MASKS})/", re.IGNORECASE)
REPEATS = re.compile(r"\d+_(?=[^\W\d_])")


def without_repeats(folder: str) -> str:
    """kohya's trainers name a folder `30_red tile`, to show its pictures 30 times an epoch."""
    match = REPEATS.match(folder)
    return folder[match.end() :] if match else folder


def _place(path: str) -> str:
    """The same for `train/images/x` and `train/captions/x`."""
    folders = (KIND.sub("", part).strip("-_ ") for part in path.split("/")[:-1])
    return "/".join([*filter(None, folders), base_name(path)])


def companions(images: Sequence[str], texts: Sequence[str]) -> dict[str, list[str]]:
    """The texts of each image: `x.txt` or `x.png.txt`, beside `x.png` or in a parallel folder."""
    if not texts:
        return {}
    folders = set(map(folder_of, images))
    apart = [name for name in texts if folder_of(name) not in folders]
    # Where the two trees differ, a bare name is enough, unless two images share it.
    names = Counter(stem(base_name(image)) for image in images) if apart else Counter()
    searches: list[tuple[Sequence[str], Callable[[str], str]]] = [(texts, str)]
    searches += [(apart, _place), (apart, base_name)] if apart else []
    found: dict[str, list[str]] = {}
    for candidates, key in searches:
        used = {name for paired in found.values() for name in paired}
        index: dict[str, list[str]] = {}
        for name in candidates:
            if name not in used:
                index.setdefault(key(stem(name)), []).append(name)
        for image in images:
            if image in found or (key is base_name and names[stem(base_name(image))] > 1):
                continue
            paired = index.get(key(image)) or index.get(key(stem(image)), [])
            if key is base_name:
                split = folder_split(image)
                paired = [t for t in paired if not split or folder_split(t) in (None, split)]
            if paired:
                found[image] = paired
    return {image: found[image] for image in images if image in found}


def masks(images: Sequence[str]) -> set[str]:
    """Those like `x-masklabel.png`, `x_mask.png` or `masks/x.png`, where `x` is an image too."""
    owners = {
        name: _place(owner)
        for name in images
        if (owner := MASK_FOLDER.sub("", MASK_SUFFIX.sub("", stem(name)))) != stem(name)
    }
    others = {_place(stem(name)) for name in images if name not in owners} if owners else set()
    return {name for name, owner in owners.items() if owner in others}
