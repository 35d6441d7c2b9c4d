"""Score one model, or compare several, on data or on tasks. With neither, a run's own validation data is used."""

import argparse
import json
from functools import partial

from config import UserError, run_command
from config.arguments import MODEL_HELP, add_allow_changed_model, add_overrides, count


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    add_list = partial(parser.add_argument, action="extend", nargs="+", default=[])
    add_list("--data", metavar="SOURCE", help="a file, folder, glob or hf:name")
    add_list("--task", metavar="NAME[=FILE]", help="core, lambada, hellaswag, piqa, arc_easy, blimp, gsm8k or your own")
    parser.add_argument("--limit", type=count, metavar="N", help="most documents, or most items of each task file")
    parser.add_argument("--shots", type=int, default=0, metavar="K", help="solved examples before each item")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--predictions", action="store_true", help="with --json, add each item's chosen answer")
    parser.add_argument("--samples", type=count, metavar="K", help="for generated answers, add pass@K")
    parser.add_argument("--output", metavar="FILE", help="write each generated reply to this new JSONL file")
    template = "whether questions go through the chat template (default: for a chat model)"
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help=template)
    add_overrides(parser)
    add_allow_changed_model(parser)
    arguments = parser.parse_args()

    from evaluation import compare_models
    from evaluation.report import format_comparison, format_results
    from generation.terminal import jsonl_writer

    options = (arguments.data, arguments.task, arguments.limit, arguments.set, arguments.allow_changed_model)
    with jsonl_writer(arguments.output) as write:  # opened first, so that a bad path costs no time
        results = compare_models(arguments.models, *options, arguments.samples, arguments.chat, arguments.shots)
        replies = []
        for model, scores in results.items():
            for name, task in scores["tasks"].items():
                replies += [{"model": model, "task": name, **row} for row in task.pop("replies", [])]
                for each in [] if arguments.predictions else [task, *task.get("tasks", {}).values()]:
                    each.pop("predictions", None)
                    each.pop("normalized_predictions", None)
        for row in replies if arguments.output else []:
            write(row)
    as_text = format_comparison
    if len(arguments.models) == 1:
        (results,) = results.values()
        del results["parameters"], results["seq_len"]
        as_text = format_results
    print(json.dumps(results) if arguments.json else as_text(results))
    if arguments.output and not replies:
        raise UserError("Nothing was written to --output, because no task is scored by generating.")


if __name__ == "__main__":
    run_command(main)
