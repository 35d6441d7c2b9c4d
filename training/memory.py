"""Goes once its importers use launch/memory.py."""

from launch.memory import SMALLER_STEP, explaining_out_of_memory, keep_freed_memory, memory_in_use  # noqa: F401


def advice_for_a_step(*_: object) -> str:
    """See `SMALLER_STEP`."""
    return SMALLER_STEP
