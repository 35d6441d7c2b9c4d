"""The callback that scores `training.tasks` during a run."""

from evaluation.answers import Question, encode_questions
from evaluation.scoring import BATCH_TOKENS, score_task
from evaluation.tasks import load_tasks
from launch import Plan
from training import Callback, Trainer


class Tasks(Callback):
    """Scores the run's tasks whenever they are due. A task that cannot be scored is refused before the first step."""

    def __init__(self, plan: Plan) -> None:
        config = plan.config
        self.tasks = load_tasks(config.training.tasks, config.training.task_limit)
        self.chat = config.data.format == "chat"
        for items in self.tasks.values():
            questions = [item for item in items if isinstance(item, Question)]
            encode_questions(plan.tokenizer, questions, config.model.seq_len, self.chat)

    def on_evaluate(self, trainer: Trainer) -> None:
        """Score each task, and log its accuracies."""
        config = trainer.plan.config
        batch_tokens = min(BATCH_TOKENS, trainer.train_step.micro_batch_size * config.model.seq_len)
        metrics = {}
        with trainer.evaluating():
            for name, items in self.tasks.items():
                score = score_task(
                    trainer.model, trainer.plan.tokenizer, items, batch_tokens, name, config.generation, self.chat
                )
                logged = [key for key, value in score.items() if isinstance(value, float) and "error" not in key]
                metrics |= {f"tasks/{name}/{key}": score[key] for key in logged}
        trainer.log_tasks(metrics)
