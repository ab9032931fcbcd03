"""A TensorBoard event file for each start of a run.

torch's writer names its files by the clock and the process, which can sort a resumed job's before
the killed one's, and it writes from a thread, where a full disk goes unnoticed.
"""

import time
from collections.abc import Mapping
from pathlib import Path

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from t2i_dist.runtime import pictures

PREFIX = "events.out.tfevents."


class Events:
    def __init__(self, folder: Path, first_step: int) -> None:
        """What earlier files hold from `first_step` on is hidden, as it will be logged anew."""
        folder.mkdir(parents=True, exist_ok=True)
        earlier = [path.name.removeprefix(PREFIX) for path in folder.glob(f"{PREFIX}*")]
        number = 1 + max(map(int, filter(str.isdecimal, earlier)), default=0)
        self.file = (folder / f"{PREFIX}{number:06d}").open("xb")
        self.records = RecordWriter(self.file)
        self._write(0, file_version="brain.Event:2")
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, step: int, **content: object) -> None:
        self.records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step, summary=Summary(value=entries))

    def image(self, step: int, tag: str, image: Image.Image) -> None:
        encoded = Summary.Image(
            height=image.height,
            width=image.width,
            colorspace=3,
            encoded_image_string=pictures.png(image),
        )
        self._write(step, summary=Summary(value=[Summary.Value(tag=tag, image=encoded)]))

    def text(self, step: int, tag: str, text: str) -> None:
        indented = "".join(f"    {line}\n" for line in text.splitlines())  # or it is Markdown
        self._write(step, summary=text_pb(tag, indented))
