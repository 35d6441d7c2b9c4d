"""The loop, and all that it needs: optimizers, schedules, parallelism, callbacks, sweeps."""

from training.callbacks import Callback
from training.metrics import Metrics
from training.trainer import Trainer, train_model

__all__ = ["Callback", "Metrics", "Trainer", "train_model"]
