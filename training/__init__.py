"""The loop, and all that it needs: the step, optimizers, schedules, parallelism, validation and logs."""

from training.callbacks import Callback
from training.metrics import Metrics
from training.trainer import Trainer, train_model
