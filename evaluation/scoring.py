"""A task's results under a model. The ranks of a run each score a part of the items."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any

import torch

from checkpoint import is_sharded
from config import GenerationConfig
from evaluation.answers import Gsm8kQuestion, encode_question, grade, reply_metrics
from evaluation.core import Core
from evaluation.items import Item
from evaluation.likelihood import BATCH_TOKENS, choose, encode_item, score_requests
from evaluation.tasks import Task, questions_in
from generation.continuation import Reply
from generation.conversations import Question
from generation.replies import complete
from launch.world import World
from model import LanguageModel
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder


@dataclass(frozen=True)
class Scorer:
    """Scores tasks with a model that is in evaluation mode. Every rank must make the same calls."""

    model: LanguageModel
    tokenizer: Tokenizer
    settings: GenerationConfig
    chat: ChatEncoder | None = None  # without it, questions are continued as plain text
    samples: int | None = None  # the k of pass@k
    batch_tokens: int = BATCH_TOKENS
    world: World = World()

    def score(self, name: str, task: Task) -> dict[str, Any]:
        """Return a task's results. `name` labels the progress bar."""
        if not isinstance(task, Core):
            return self._score_questions(name, task) if questions_in(task) else self._score_items(name, task)
        tasks = {label: self._score_items(label, items) for label, items in task.tasks.items()}
        score = fmean((tasks[label]["accuracy"] - chance) / (1 - chance) for label, chance in task.chances.items())
        too_long = sum(each["too_long"] for each in tasks.values())
        return {"score": score, "coverage": task.coverage(), "too_long": too_long, "tasks": tasks}

    def predict(self, name: str, items: list[Item]) -> list[tuple[int, int, bool]]:
        """Return each item's chosen option, plain and normalised, and whether a choice was too long to score."""
        groups = [encode_item(self.tokenizer, item, self.model.config.seq_len) for item in items]
        sums = score_requests(self.model, groups, self.batch_tokens, name)
        return [(*choose(item, group, each), not group) for item, group, each in zip(items, groups, sums, strict=True)]

    def _score_items(self, name: str, items: list[Item]) -> dict[str, Any]:
        plain, normalized, too_long = zip(*self._share(partial(self.predict, name), items), strict=True)
        results: dict[str, Any] = {"items": len(items), "too_long": sum(too_long)}
        for prefix, chosen in [("", plain)] if items[0].is_core else [("", plain), ("normalized_", normalized)]:
            is_right = [option == item.answer for option, item in zip(chosen, items, strict=True)]
            results |= _mean(f"{prefix}accuracy", is_right, f"{prefix}standard_error")
            results[f"{prefix}predictions"] = list(chosen)
        return results

    def _score_questions(self, name: str, items: list[Question]) -> dict[str, Any]:
        greedy = [group[0] for group in self._ask(name, items, 0.0, 1)]
        rows = [_describe(items, index, None, reply) for index, reply in enumerate(greedy)]
        results = {"items": len(items), **_mean("exact_match", [row["correct"] for row in rows])}
        if isinstance(items[0], Gsm8kQuestion):
            strict = [grade(item, reply, strict=True)["correct"] for item, reply in zip(items, greedy, strict=True)]
            results |= _mean("strict_match", strict)
        results |= {"predictions": [row["prediction"] for row in rows], **reply_metrics(self.tokenizer, greedy)}
        if self.samples:
            temperature = self.settings.temperature or 1.0  # at 0, all samples would be equal
            shares_right = []
            for index, group in enumerate(self._ask(name, items, temperature, self.samples)):
                rows += [_describe(items, index, sample, reply) for sample, reply in enumerate(group)]
                shares_right.append(fmean(row["correct"] for row in rows[-self.samples :]))
            results |= _mean("pass_at_1", shares_right)
            results |= _mean(f"pass_at_{self.samples}", [share > 0 for share in shares_right])
        return results | {"chat": bool(self.chat), "max_new_tokens": self.settings.max_new_tokens, "replies": rows}

    def _ask(self, name: str, items: list[Question], temperature: float, samples: int) -> list[list[Reply]]:
        stop = list(self.settings.stop)
        if not self.chat:  # a base model would go on for ever
            stop.append("Question:" if isinstance(items[0], Gsm8kQuestion) else "\n")
        changes = {"stop": stop, "temperature": temperature, "seed": self.settings.seed or 0}
        settings = self.settings.model_copy(update=changes)
        ask = partial(complete, self.model, self.tokenizer, settings=settings, samples=samples, progress=name)
        seq_len = self.model.config.seq_len
        return self._share(ask, [encode_question(item, self.tokenizer, self.chat, seq_len) for item in items])

    def _share(self, function: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> list[Any]:
        """Return `function(inputs)`, of which each rank computes a part."""
        size = self.world.size
        with in_lockstep(self.model, self.world):
            mine = function(inputs[self.world.rank :: size])
        parts = self.world.all_gather(mine)
        return [parts[index % size][index // size] for index in range(len(inputs))]


@contextmanager
def in_lockstep(model: LanguageModel, world: World) -> Iterator[None]:
    """Under FSDP, every call of `decode` needs all ranks. So one that has finished goes on calling until all have."""
    if not any(map(is_sharded, model.modules())):
        yield
        return
    decode = model.decode

    def announced_decode(*arguments: Any, **keywords: Any) -> torch.Tensor:
        world.any(True)
        return decode(*arguments, **keywords)

    model.decode = announced_decode  # type: ignore[method-assign]
    try:
        yield
    finally:
        del model.decode
    while world.any(False)[0]:
        decode(torch.zeros(1, 1, dtype=torch.long, device=next(model.parameters()).device))


def _describe(items: list[Question], index: int, sample: int | None, reply: Reply) -> dict[str, Any]:
    return {"index": index, "sample": sample, "row": items[index].row, **grade(items[index], reply), **reply.to_json()}


def _mean(name: str, values: list[Any], error_name: str = "") -> dict[str, Any]:
    error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0
    return {name: fmean(values), error_name or f"{name}_standard_error": error}
