"""Write about 10,900 captioned emoji in three styles, as a source for `t2i-dist prepare`.

    python examples/emoji.py emoji-source
    t2i-dist prepare emoji-source --out data/emoji --size 32

Captions are composed, as in "woman farmer: dark skin tone, Noto style". A tenth of the pairs of
emoji and style is held out, so most test captions ask for a known emoji in a style that training
did not show it in. The pictures and names are fetched with `npm pack`, which runs none of their
code. The folder's CREDITS.md names their makers and licences.
"""

import hashlib
import json
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import click


class Style(NamedTuple):
    package: str
    folder: str  # of the pictures, inside the package
    credit: str


STYLES = {
    "Noto": Style(
        "emoji-datasource-google@16.0.0", "img/google/64", "Noto Emoji, by Google (Apache-2.0)"
    ),
    "Twemoji": Style(
        "emoji-datasource-twitter@16.0.0",
        "img/twitter/64",
        "Twemoji, by Twitter and other contributors (CC BY 4.0)",
    ),
    "Fluent": Style("@lobehub/fluent-emoji-3d@1.1.0", "assets", "Fluent Emoji, by Microsoft (MIT)"),
}
NAMES = Style(
    "emojibase-data@17.0.0", "en", "Names from Unicode's CLDR (Unicode licence), through Emojibase"
)
HELD_OUT_ONE_IN = 10


def package_files(style: Style) -> Iterator[tuple[PurePosixPath, bytes]]:
    """The files in the style's folder, without extracting the package."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["npm", "pack", "--silent", "--ignore-scripts", style.package]
        subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        [archive] = Path(scratch).glob("*.tgz")
        with tarfile.open(archive) as tar:
            for member in tar:
                path = PurePosixPath(member.name)
                if member.isfile() and path.parent == PurePosixPath("package", style.folder):
                    yield path, tar.extractfile(member).read()


def code_points(hexcode: str) -> str:
    """The packages differ in case, and in whether they write the variation selector."""
    return hexcode.lower().replace("-fe0f", "")


def emoji_names() -> dict[str, str]:
    [data] = (content for path, content in package_files(NAMES) if path.name == "data.json")
    forms = (form for emoji in json.loads(data) for form in (emoji, *emoji.get("skins", ())))
    return {code_points(form["hexcode"]): form["label"] for form in forms}


def split_of(code: str, style: str) -> str:
    digest = hashlib.sha256(f"{code} {style}".encode()).digest()
    return "train" if int.from_bytes(digest) % HELD_OUT_ONE_IN else "test"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
def main(folder: Path) -> None:
    if not shutil.which("npm"):
        raise click.ClickException("npm is needed to fetch the pictures. Install Node.js.")
    names, rows = emoji_names(), {}
    for name, style in STYLES.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for path, content in package_files(style):
            if (code := code_points(path.stem)) in names:
                file = f"{name}/{code}{path.suffix}"
                (folder / file).write_bytes(content)
                rows[file] = {"text": f"{names[code]}, {name} style", "split": split_of(code, name)}
    lines = (json.dumps({"file_name": file, **row}) for file, row in sorted(rows.items()))
    (folder / "metadata.jsonl").write_text("".join(f"{line}\n" for line in lines))
    credits = (f"- {s.credit}, from npm's {s.package}\n" for s in (*STYLES.values(), NAMES))
    (folder / "CREDITS.md").write_text("# Credits\n\n" + "".join(credits))
    held_out = sum(row["split"] == "test" for row in rows.values())
    print(f"Wrote {len(rows):,} emoji to {folder}; {held_out:,} of them are held out.")


if __name__ == "__main__":
    main()
