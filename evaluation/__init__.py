"""Loss, bits per byte, and multiple-choice tasks."""

from evaluation.command import evaluate_model, format_results
from evaluation.scoring import score_task
from evaluation.tasks import load_tasks
from evaluation.validation import Score, evaluating, score_corpus, summarise

__all__ = [
    "Score",
    "evaluate_model",
    "evaluating",
    "format_results",
    "load_tasks",
    "score_corpus",
    "score_task",
    "summarise",
]
