"""Download missing data, train the tokenizer, and describe or tokenize the data. Training needs none of it."""

import argparse
from pathlib import Path

from config import get_config, run_command
from config.arguments import add_settings_arguments, count


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_settings_arguments(parser)
    parser.add_argument("--show", type=count, nargs="?", const=1, default=0, metavar="N", help="show N examples")
    parser.add_argument("--limit", type=count, metavar="N", help="describe only the first N documents of each source")
    parser.add_argument("--clean", action="store_true", help="remove what was downloaded, and nothing else")
    parser.add_argument("--tokenize", metavar="DIR", help="write the training data as token files, for data.train=DIR")
    arguments = parser.parse_args()
    if arguments.tokenize is not None and (arguments.show or arguments.limit or arguments.clean):
        parser.error("--tokenize cannot be combined with --show, --limit or --clean")
    if arguments.tokenize == "":
        parser.error("--tokenize needs the name of a folder")
    config = get_config(arguments.config, arguments.set)

    from data.origin import remove_downloads
    from experiments.preparation import prepare
    from experiments.tokenizing import tokenize

    if arguments.clean:
        removed = [f"removed {path}" for path in remove_downloads(config.data)]
        print("\n".join(removed) or "There are no unchanged downloads to remove.")
    elif arguments.tokenize:
        print("\n".join(tokenize(config, Path(arguments.tokenize).expanduser())))
    else:
        for line in prepare(config, arguments.show, arguments.limit):
            print(line, flush=True)


if __name__ == "__main__":
    run_command(main)
