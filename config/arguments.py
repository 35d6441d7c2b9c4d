"""Command-line arguments that several scripts share."""

import argparse

MODEL_HELP = "a run folder, a checkpoint folder, a transformers folder or a Hub name"


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", default="openweb.config.json", metavar="FILE_OR_PRESET", help="default: %(default)s"
    )
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    explanation = "change one setting; the value is JSON, or else a plain string"
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help=explanation)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
