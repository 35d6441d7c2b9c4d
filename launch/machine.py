"""Goes once its importers use launch/execution.py."""

from launch.execution import check_machine  # noqa: F401
