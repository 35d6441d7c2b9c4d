"""Where a run starts: from scratch, or from the weights or the checkpoint of an earlier one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from checkpoint import Checkpoint, Description, RunFolder
from config import Config, ModelConfig
from launch.world import World
from model.variants import ModelArgument, construct_model
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from checkpoint.stored_model import StoredModel

REMEDY = "Restore what changed, or choose a new run_dir, and there set training.init_from or training.resume_from."


@dataclass(frozen=True)
class Start:
    """What is there before a run's first step."""

    asked: Config  # the user's settings, before any was inherited or filled in
    tokenizer: Tokenizer | None = None  # if the weights bring one
    base: "StoredModel | None" = None  # the weights to load
    checkpoint: Checkpoint | None = None  # the run to continue
    is_branch: bool = False  # the checkpoint is another run's

    @property
    def resumed(self) -> Description | None:
        """The run's own description, if it has begun before."""
        return self.checkpoint.description if self.checkpoint and not self.is_branch else None

    def construct(self, shape: ModelConfig, vocab_size: int, given: ModelArgument = None) -> nn.Module:
        """Construct the run's model with its initial values, unless it was `given` to the trainer."""
        return self.base.construct(shape, given) if self.base else construct_model(shape, vocab_size, given)


def find_start(config: Config, world: World, model: object = None) -> tuple[Config, Start]:
    """Return the settings with all that they inherit, and the start. A run's own checkpoint comes first."""
    own = world.on_main(RunFolder(config.run_dir).newest)
    if config.data.origin and (own is None or own.config.data.validation is None):
        from data.origin import without_unused_origin

        config = config.model_copy(update={"data": without_unused_origin(config.data)})
    tokenizer = getattr(model, "tokenizer", None)
    if own is None and config.from_scratch and not isinstance(tokenizer, Tokenizer):
        return config, Start(config)
    from launch.inheritance import inherit

    return inherit(config, world, own, tokenizer)
