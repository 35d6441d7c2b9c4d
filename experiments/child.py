"""The process of one run of a sweep: `child.py SWEEP_PID path/to/train.py ARGUMENTS...`

With `--against` it imports another revision's packages, so it keeps to what every release's `Trainer` has.
"""

import json
import os
import runpy
import signal
import sys
import threading
import time
from typing import Any

import psutil

from training import Trainer

construct = Trainer.__init__


def construct_and_record(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Construct the trainer, and note its costs as its own code counts them."""
    construct(trainer, *args, **kwargs)
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    costs = {"parameters": parameters, "flops_per_token": trainer.flops_per_token}
    (trainer.folder.path / ".costs.json").write_text(json.dumps(costs))


def stop_when_orphaned(sweep: int) -> None:
    """Ask the run to save and stop once the sweep has gone, which after `kill -9` cannot do so itself."""
    while psutil.pid_exists(sweep) if os.name == "nt" else os.getppid() == sweep:
        time.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=stop_when_orphaned, args=[int(sys.argv[1])], daemon=True).start()
    Trainer.__init__ = construct_and_record  # type: ignore[assignment, method-assign]
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
