"""Command-line arguments that several scripts share."""

import argparse

MODEL_HELP = "a run folder, a checkpoint folder, a transformers folder or a Hub name"


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--config` and `--set`."""
    explanation = "default: openweb.config.json, unless --set names a model to start from and its data"
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help=explanation)
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    """Add `--set`."""
    explanation = "change one setting; the value is JSON, or else a plain string"
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help=explanation)


def add_allow_changed_model(parser: argparse.ArgumentParser) -> None:
    """Add `--allow-changed-model`."""
    explanation = "load the weights even if model/ no longer computes what they were trained with"
    parser.add_argument("--allow-changed-model", action="store_true", help=explanation)


def count(text: str) -> int:
    """Parse an argument that is a whole number from 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
