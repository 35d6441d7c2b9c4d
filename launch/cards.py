"""Goes once its importers use launch/speed.py."""

from launch.speed import CARDS, Card, find_card  # noqa: F401
