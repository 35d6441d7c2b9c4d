"""From settings, data and device to the plan of a run. Every choice is made here, once, and `plan.py` has the order."""

from launch.plan import Plan, make_plan
from launch.world import World
