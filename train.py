"""Train a model. The same command again resumes."""

import argparse

from config import RunError, get_config, run_command
from config.arguments import add_settings_arguments, count
from config.signals import exit_on_signals


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_settings_arguments(parser)
    parser.add_argument("--stop-at", type=count, metavar="STEP", help="save after this step and exit")
    parser.add_argument(
        "--dry-run", action="store_true", help="check settings and data, print the costs, write nothing"
    )
    parser.add_argument("--card", metavar="NAME", help="with --dry-run, estimate for a card such as H100 or 8xH100")
    arguments = parser.parse_args()
    if arguments.card and not arguments.dry_run:
        parser.error("--card is for --dry-run")
    if not arguments.dry_run:
        exit_on_signals()
    config = get_config(arguments.config, arguments.set)

    # Imported late in every script, so that --help and a mistake in the settings do not wait for torch.
    from training import Trainer

    if arguments.dry_run:
        from experiments.dry_run import dry_run

        print(*dry_run(config, arguments.card), sep="\n")
        return
    trainer = Trainer(config, stop_at=arguments.stop_at)
    try:
        trainer.fit()
    except OSError as error:  # once the run has begun, this is a failure of the run and not the user's mistake
        raise RunError(f"Cannot read or write a file of the run: {error}") from error


if __name__ == "__main__":
    run_command(main)
