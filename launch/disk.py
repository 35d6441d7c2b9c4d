"""The disk space that a run's checkpoints and exports need, and whether it is there."""

import math
import shutil
import sys
from collections.abc import Iterator

from checkpoint import RunFolder
from config import Config
from launch.memory import stored_bytes
from model.costs import Costs


def expected_disk(config: Config, costs: Costs, steps: int) -> dict[str, int]:
    """The most bytes that the run folder holds at one time, by purpose. `steps` is 0 if it is not known yet."""
    training, weights, size = config.training, 4 * costs.parameters, stored_bytes(config, costs)
    milestones = min(math.ceil(100 / (training.checkpoint_percent or 100)), steps or 100)  # the last is the end
    before_decay = config.optimizer.schedule in ("wsd", "step")
    # While the last one is written, the newest and the best are still there.
    count = min(training.keep_last + 1 + before_decay + milestones, steps or sys.maxsize)
    needs = {f"up to {count} checkpoints of {_describe_bytes(size)}": count * size}
    if exports := milestones * len(training.export_milestones):
        needs[f"{exports} exports of {_describe_bytes(weights)}"] = exports * weights
    return needs


def describe_disk(config: Config, costs: Costs, steps: int) -> str:
    """The need in one line."""
    needs = expected_disk(config, costs, steps)
    return f"{_describe_bytes(sum(needs.values()))}, for {' and '.join(needs)}"


def disk_warnings(config: Config, costs: Costs, steps: int) -> Iterator[str]:
    """A warning, if the need is more than is free. What a resumed run has written already counts as room."""
    folder = RunFolder(config.run_dir).path.absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    written = sum(file.stat().st_size for file in folder.glob("*/step-*/**/*.safetensors"))
    if sum(expected_disk(config, costs, steps).values()) > free + written:
        yield (
            f"Warning: the run needs {describe_disk(config, costs, steps)}, and the disk of {config.run_dir} has "
            f"{_describe_bytes(free)} free. Free some space, choose another run_dir, or lower training.keep_last."
        )


def _describe_bytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
