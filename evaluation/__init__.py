"""Scoring stored models on text, on tasks and on CORE, and scoring tasks during a run."""

from evaluation.command import compare_models, evaluate_model
from evaluation.likelihood import score
