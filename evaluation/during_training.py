"""The callback that scores `training.tasks` during a run."""

from typing import Any

from config import UserError
from evaluation.answers import encode_question
from evaluation.core import Core
from evaluation.report import flatten
from evaluation.scoring import Scorer
from evaluation.tasks import load_tasks, questions_in
from launch import Plan
from model import LanguageModel
from tokenizer.chat import ChatEncoder
from training import Callback, Trainer


class Tasks(Callback):
    """Scores the run's tasks whenever they are due. A task that cannot be scored is refused before the first step."""

    def __init__(self, plan: Plan) -> None:
        config = plan.config
        self.tasks = load_tasks(config.training.tasks, config.training.task_limit, config.data)
        self.chat = ChatEncoder(plan.tokenizer, plan.description.date) if plan.description.is_chat else None
        for task in self.tasks.values():
            for question in questions_in(task):
                encode_question(question, plan.tokenizer, self.chat, config.model.seq_len)

    def summary(self) -> dict[str, str]:
        """Say how much of CORE is scored."""
        return {name: task.coverage() for name, task in self.tasks.items() if isinstance(task, Core)}

    def on_start(self, trainer: Trainer) -> None:
        """Refuse a model that tasks cannot be put to."""
        if not isinstance(trainer.model, LanguageModel):
            raise UserError("training.tasks needs a model that is a LanguageModel, such as a subclass of GPT.")

    def on_evaluate(self, trainer: Trainer) -> None:
        """Score each task, in batches no larger than a micro-batch, and log the results that are worth a curve."""
        config = trainer.plan.config
        batch_tokens = trainer.train_step.micro_batch_size * config.model.seq_len
        model: Any = trainer.model
        scorer = Scorer(model, trainer.plan.tokenizer, config.generation, self.chat, None, batch_tokens, trainer.world)
        with trainer.evaluating():
            results = {name: scorer.score(name, task) for name, task in self.tasks.items()}
        metrics = {}
        for key, value in flatten({"tasks": results}, "tasks/").items():
            if key.endswith("too_long") or (isinstance(value, float) and not key.endswith("standard_error")):
                metrics[key] = value
        trainer.log_tasks(metrics)
