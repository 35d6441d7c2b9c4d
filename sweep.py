"""Train variants over several seeds, and say what each change is worth. The same command again resumes."""

import argparse
import math

from config import get_config, run_command
from config.arguments import add_settings_arguments, count


def multiples(text: str) -> list[float]:
    """Parse positive numbers with commas between them."""
    numbers = [float(number) for number in text.split(",")]
    if not all(0 < number < math.inf for number in numbers):
        raise argparse.ArgumentTypeError("each must be above 0")
    return numbers


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_settings_arguments(parser)
    add = parser.add_argument
    add("--arm", action="append", default=[], metavar="'NAME KEY=VALUE ...'", help="the first is the baseline")
    add("--against", metavar="REV", help="compare the working tree with this git revision")
    add("--vary", action="append", default=[], metavar="SECTION.KEY=A,B", help="repeat it for a grid")
    add("--tune", action="append", default=[], metavar="SECTION.KEY=A,B,C", help="judge each arm at its best value")
    add("--verdict", action="store_true", help="find how much compute the baseline needs to match each arm")
    add("--lengths", type=multiples, default=[], metavar="0.5,2,4", help="the baseline's other lengths, for --verdict")
    add("--seeds", type=count, default=3, metavar="N", help="default: %(default)s")
    add("--tune-seeds", type=count, default=1, metavar="N", help="for each value of --tune. default: %(default)s")
    add("--jobs", type=count, default=1, metavar="N", help="train N runs at once, each on its own cores or card")
    add("--rerun", action="store_true", help="move the runs of other code or data to superseded/")
    arguments = parser.parse_args()
    if arguments.against == "":
        parser.error("--against is empty. Name a revision, such as HEAD.")
    if not (arguments.arm or arguments.against or arguments.vary or arguments.tune):
        parser.error("say what to compare, with --arm, --against, --vary or --tune")
    if arguments.lengths and not arguments.verdict:
        parser.error("--lengths is for --verdict")
    config = get_config(arguments.config, arguments.set)

    from experiments.sweep import sweep

    options = {name: getattr(arguments, name) for name in ("against", "tune", "tune_seeds", "verdict", "lengths")}
    print(sweep(config, arguments.vary, arguments.seeds, arguments.rerun, arguments.arm, arguments.jobs, **options))


if __name__ == "__main__":
    run_command(main)
