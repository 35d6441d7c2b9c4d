"""Score one model, or compare several, on data or on tasks. With neither, a run's own validation data is used."""

import argparse
import json

from config import run_command
from config.arguments import MODEL_HELP, add_allow_changed_model, add_overrides, count


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--data", action="extend", nargs="+", default=[], metavar="SOURCE", help="a file, folder, glob or hf:name"
    )
    tasks = "lambada, hellaswag, piqa, arc_easy, blimp, or any name for your own file"
    parser.add_argument("--task", action="extend", nargs="+", default=[], metavar="NAME[=FILE]", help=tasks)
    parser.add_argument("--limit", type=count, metavar="N", help="most documents, or most items of each task file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--predictions", action="store_true", help="with --json, add each item's chosen answer")
    add_overrides(parser)
    add_allow_changed_model(parser)
    arguments = parser.parse_args()

    from evaluation import compare_models, evaluate_model, format_comparison, format_results

    options = (arguments.data, arguments.task, arguments.limit, arguments.set, arguments.allow_changed_model)
    if len(arguments.models) == 1:
        results = evaluate_model(arguments.models[0], *options)
        each_model, text = [results], format_results(results)
    else:
        results = compare_models(arguments.models, *options)
        each_model, text = list(results.values()), format_comparison(results)
    if not arguments.predictions:
        for scores in each_model:
            for task in scores["tasks"].values():
                del task["predictions"], task["normalized_predictions"]
    print(json.dumps(results) if arguments.json else text)


if __name__ == "__main__":
    run_command(main)
