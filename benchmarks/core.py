"""Our CORE answers and items a second beside those of nanochat's evaluator, with the same model and files.

python -m benchmarks.core --nanochat CHECKOUT eval_bundle/eval_data/commonsense_reasoning/openbook_qa.jsonl
"""

import argparse
import json
import random
import runpy
import time
from pathlib import Path
from typing import Any

import torch

from config import GenerationConfig
from config.messages import markdown_table
from evaluation.core import read_task
from evaluation.scoring import Scorer
from interop import load_model
from tokenizer import Tokenizer


class TheirTokenizer:
    """Our tokenizer, as nanochat calls its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def __call__(self, texts: list[str], prepend: int) -> list[list[int]]:
        """Encode each text after the token `prepend`."""
        return [[prepend, *encoding.ids] for encoding in self.tokenizer.backend.encode_batch(texts)]

    def get_bos_token_id(self) -> int:
        """Return the start token."""
        return self.tokenizer.bos_id


class Gold:
    """Stands in for a row's `gold`. nanochat returns only whether its answer equals that, which tells us the answer."""

    answer = -1

    def __eq__(self, answer: Any) -> bool:
        self.answer = answer
        return True


def their_answers(evaluator: dict[str, Any], model: Any, file: Path, arguments: argparse.Namespace) -> list[int]:
    """Run nanochat's evaluator on rows that are shuffled and limited as its scripts/base_eval.py does."""
    rows = list(map(json.loads, file.read_bytes().splitlines()))
    random.Random(1337).shuffle(rows)
    rows = rows[: max(arguments.limit, arguments.shots + 1)]
    kind = "multiple_choice" if "choices" in rows[0] else "schema" if "gold" in rows[0] else "language_modeling"
    task = {"task_type": kind, "num_fewshot": arguments.shots, "continuation_delimiter": arguments.delimiter}
    tokenizer = TheirTokenizer(model.tokenizer)
    answers = []
    for index, row in enumerate(rows[: arguments.limit]):
        gold = Gold()
        data = [*rows[:index], row | {"gold": gold}, *rows[index + 1 :]]
        is_right = evaluator["evaluate_example"](index, model, tokenizer, data, arguments.device, task)
        answers.append(is_right - 1 if kind == "language_modeling" else gold.answer)
    return answers


def compare(evaluator: dict[str, Any], model: Any, file: Path, arguments: argparse.Namespace) -> list[str]:
    """Return one row of the table. Both times include reading, prompting and tokenizing."""
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    start = clock()
    items = read_task(file, arguments.delimiter, arguments.shots, arguments.limit)
    ours = Scorer(model, model.tokenizer, GenerationConfig()).score("", items)["predictions"]
    middle = clock()
    theirs = their_answers(evaluator, model, file, arguments)
    our_rate = len(items) / (middle - start)
    their_rate = len(items) / (clock() - middle)
    same = sum(mine == other for mine, other in zip(ours, theirs, strict=True))
    accuracy = sum(mine == item.answer for mine, item in zip(ours, items, strict=True)) / len(items)
    rates = [f"{rate:.2f}" for rate in (our_rate, their_rate, our_rate / their_rate)]
    return [file.stem, str(arguments.shots), str(len(items)), f"{accuracy:.4f}", str(same), *rates]


@torch.no_grad()
def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a task in one of CORE's three layouts")
    parser.add_argument("--nanochat", required=True, type=Path, help="a checkout of it")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--delimiter", default=" ", help="between a context and its continuation")
    parser.add_argument("--limit", type=int, default=20, help="items from each file")
    parser.add_argument("--cpu-time", action="store_true", help="count this process's CPU time, on a busy machine")
    arguments = parser.parse_args()
    evaluator = runpy.run_path(str(arguments.nanochat / "nanochat" / "core_eval.py"))
    model: Any = load_model(arguments.model, arguments.device)[0]
    model.max_seq_len = model.config.seq_len  # nanochat's name for it
    model(torch.zeros(2, 16, dtype=torch.long, device=arguments.device))  # so that neither pays for the first call
    header = ["Task", "Shots", "Items", "Accuracy", "Same answer", "Items a second", "nanochat's", "Ratio"]
    print(markdown_table([header, *(compare(evaluator, model, file, arguments) for file in arguments.files)]))


if __name__ == "__main__":
    main()
