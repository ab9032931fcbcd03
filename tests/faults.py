"""`t2i-dist train`, in which one rank gets a real signal at a chosen moment.

FAULT="KILL step=6 rank=1" sends it at the start of that step. With `at=commit` it comes during that
step's save, when the rank's shard is on disk and the checkpoint is not yet complete.
"""

import os
import signal
import sys

from t2i_dist.commands import cli
from t2i_dist.runtime import files
from t2i_dist.training.saving import Saver
from t2i_dist.training.trainer import Trainer

if __name__ == "__main__":
    name, *pairs = os.environ["FAULT"].split()
    fault = {"at": "step", **dict(pair.split("=") for pair in pairs)}
    armed = os.environ.get("RANK", "0") == fault["rank"]
    armed &= os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    step, seal, save = Trainer.step, files.seal, Saver.save

    def strike(moment, now):
        if armed and now and fault["at"] == moment:
            os.kill(os.getpid(), signal.Signals[f"SIG{name}"])

    def faulty_step(trainer, number, *rest):
        strike("step", number == int(fault["step"]))
        return step(trainer, number, *rest)

    def faulty_seal(path):
        strike("commit", path.parent.name.startswith(f".step-{int(fault['step']):08d}"))
        return seal(path)

    def timely_save(saver, *arguments):
        """A fault in a step comes after the saves that were begun before it."""
        save(saver, *arguments)
        if fault["at"] == "step":
            saver.wait()

    Trainer.step, files.seal, Saver.save = faulty_step, faulty_seal, timely_save
    cli.main(["train", *sys.argv[1:]])
