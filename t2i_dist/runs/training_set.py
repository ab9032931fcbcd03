"""Finding the prepared set that a model was trained on. The model file holds only its hash."""

import os
from contextlib import suppress
from pathlib import Path

from t2i_dist.config import DEFAULT_DATA
from t2i_dist.data.prepared import Prepared, last_seen
from t2i_dist.errors import UserError
from t2i_dist.runs import checkpoint, layout, model_file
from t2i_dist.runs.model_file import Metadata
from t2i_dist.runtime import files


def remember(run: Path, data: Prepared) -> None:
    """A relative path in the run's folder, so that the two can move together."""
    path = os.path.relpath(data.folder.resolve(), run.resolve())
    files.write(run / layout.DATA_PATH, os.fsencode(path))
    data.remember()


def find(run: Path, metadata: Metadata) -> Prepared | None:
    """Where the run's folder says, or where this user last trained on it."""
    folder = model_file.home(run)
    places = [folder / metadata.data_dir] if metadata.data_dir else []
    with suppress(OSError):
        places.append(folder / os.fsdecode((folder / layout.DATA_PATH).read_bytes()))
    with suppress(LookupError, TypeError, UserError):  # a run that was copied without its set
        places.append(Path(checkpoint.history(folder)[-1]["config"]["data"]["dir"]))
    for place in (*places, *last_seen(metadata.data), Path(DEFAULT_DATA)):
        with suppress(UserError, OSError, ValueError):
            if (data := Prepared(place.resolve())).fingerprint == metadata.data:
                return data
    return None


def require(run: Path, metadata: Metadata) -> Prepared:
    if (data := find(run, metadata)) is None:
        raise UserError(f"The set that {run} was trained on was not found. Name it with --data.")
    return data
