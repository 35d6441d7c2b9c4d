"""What a run tells its user: the console, the log files, TensorBoard, and a record of each start."""

from checkpoint.run_logs import read_metrics
from config import Config
from interop.weights_and_biases import WeightsAndBiases
from training.callbacks import Callback
from training.reporting.console import Console
from training.reporting.inspection import LayerNorms, MilestoneExports, Profiler
from training.reporting.logs import LossLog, MetricsFile, TensorBoard, last_metrics
from training.reporting.provenance import record_start
from training.reporting.summary import summarise

__all__ = ["built_in_callbacks", "last_metrics", "read_metrics", "record_start", "summarise"]


def built_in_callbacks(config: Config, is_main: bool) -> list[Callback]:
    """The callbacks that the `logging` settings ask for. Only the first rank writes anything."""
    callbacks: list[Callback] = [LayerNorms()] if config.logging.layer_norms else []
    if not is_main:
        return callbacks
    callbacks += [MetricsFile(), TensorBoard(), Console()]
    if config.logging.wandb:
        callbacks.append(WeightsAndBiases(config.logging.wandb))
    if config.logging.loss_log:
        callbacks.append(LossLog())
    if config.logging.profile_steps:
        callbacks.append(Profiler(*config.logging.profile_steps))
    if config.training.export_milestones:
        callbacks.append(MilestoneExports())
    return callbacks
