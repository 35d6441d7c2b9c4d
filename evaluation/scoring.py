"""A task's results under a model. The ranks of a run each score a part of the items."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any

import torch

from checkpoint import is_sharded
from config import GenerationConfig, RunError
from evaluation.answers import Gsm8kQuestion, encode_question, grade, reply_metrics
from evaluation.core import Core
from evaluation.items import Item
from evaluation.likelihood import BATCH_TOKENS, predict
from evaluation.tasks import Task, questions_in
from generation import Reply
from generation.conversations import Question
from generation.replies import complete
from launch import World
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

    def _score_items(self, name: str, items: list[Item]) -> dict[str, Any]:
        work = partial(predict, self.model, self.tokenizer, self.batch_tokens, name)
        plain, normalized, too_long = zip(*share(work, items, self.model, self.world), strict=True)
        results: dict[str, Any] = {"items": len(items), "too_long": sum(too_long)}
        for prefix, chosen in [("", plain)] if items[0].is_core else [("", plain), ("normalized_", normalized)]:
            is_right = [option == item.answer for option, item in zip(chosen, items, strict=True)]
            results |= _mean(f"{prefix}accuracy", is_right)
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
            fractions_right = []
            for index, group in enumerate(self._ask(name, items, temperature, self.samples)):
                rows += [_describe(items, index, sample, reply) for sample, reply in enumerate(group)]
                fractions_right.append(fmean(row["correct"] for row in rows[-self.samples :]))
            results |= _mean("pass_at_1", fractions_right)
            results |= _mean(f"pass_at_{self.samples}", [fraction > 0 for fraction in fractions_right])
        return results | {"chat": bool(self.chat), "max_new_tokens": self.settings.max_new_tokens, "replies": rows}

    def _ask(self, name: str, items: list[Question], temperature: float, samples: int) -> list[list[Reply]]:
        stop = list(self.settings.stop)
        if not self.chat:  # a base model would go on for ever
            stop.append("Question:" if isinstance(items[0], Gsm8kQuestion) else "\n")
        changes = {"stop": stop, "temperature": temperature, "seed": self.settings.seed or 0}
        settings = self.settings.model_copy(update=changes)
        prompts = [encode_question(item, self.tokenizer, self.chat, self.model.config.seq_len) for item in items]
        work = partial(complete, self.model, self.tokenizer, prompts, settings, samples, name)
        return share(work, range(len(items)), self.model, self.world)


def share(work: Callable[[Any], list[Any]], inputs: Any, model: LanguageModel, world: World) -> list[Any]:
    """Return `work(inputs)`, of which each rank computes a part. A `RunError` on one rank is raised on all.

    Under FSDP, every call of `decode` needs all ranks. So one that has finished goes on calling until all have.
    """
    decode = model.decode
    in_lockstep = any(map(is_sharded, model.modules()))

    def announced_decode(*arguments: Any, **keywords: Any) -> torch.Tensor:
        world.any(True)
        return decode(*arguments, **keywords)

    if in_lockstep:
        model.decode = announced_decode  # type: ignore[method-assign]
    try:
        mine: Any = work(inputs[world.rank :: world.size])
    except RunError as error:
        mine = error
    finally:
        if in_lockstep:
            del model.decode
    while in_lockstep and world.any(False)[0]:
        decode(torch.zeros(1, 1, dtype=torch.long, device=next(model.parameters()).device))
    parts = world.all_gather(mine)
    for part in (mine, *parts):
        if isinstance(part, RunError):
            raise part
    return [parts[index % world.size][index // world.size] for index in range(len(inputs))]


def _describe(items: list[Question], index: int, sample: int | None, reply: Reply) -> dict[str, Any]:
    return {"index": index, "sample": sample, "row": items[index].row, **grade(items[index], reply), **reply.to_json()}


def _mean(name: str, values: list[Any]) -> dict[str, Any]:
    error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0
    return {name: fmean(values), f"{name}_standard_error".replace("accuracy_", ""): error}
