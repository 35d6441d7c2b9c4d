"""A model on disk whose weights have not been read yet. interop/ has subclasses for other people's formats."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from checkpoint.folder import Checkpoint
from checkpoint.tensors import check_shapes
from config import GenerationConfig, ModelConfig, notice
from model import build_model
from tokenizer import Tokenizer

ModelArgument = nn.Module | Callable[[ModelConfig, int], nn.Module] | None  # what a `Trainer` may be given


def construct_model(config: ModelConfig, vocab_size: int, given: ModelArgument) -> nn.Module:
    """Return the model that was given to the `Trainer`, or else ours with its initial values."""
    return given if isinstance(given, nn.Module) else (given or build_model)(config, vocab_size)


@dataclass(frozen=True)
class StoredModel:
    """A stored model's settings and tokenizer, with the methods that load its weights."""

    name: str
    shape: ModelConfig
    vocab_size: int  # an imported model may have more rows than its tokenizer has entries
    tokenizer: Tokenizer
    generation: GenerationConfig
    is_chat: bool  # whether it was trained as a chat model
    trained_context: int  # the longest context that its weights were trained for
    probe: dict[str, Any] = field(default_factory=dict)
    custom_model: str | None = None  # the class from outside `model/` that it was trained with
    checkpoint: Any = None  # its `Checkpoint`, unless it was imported

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Describe the model of a checkpoint."""
        config = checkpoint.config
        return cls(
            name=str(checkpoint.path),
            shape=config.model,
            vocab_size=checkpoint.manifest["vocab_size"],
            tokenizer=checkpoint.tokenizer,
            generation=config.generation,
            is_chat=checkpoint.description.is_chat,
            trained_context=checkpoint.description.trained_context,
            probe=checkpoint.probe or {},
            custom_model=checkpoint.manifest.get("custom_model"),
            checkpoint=checkpoint,
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each stored tensor, by name."""
        return self.checkpoint.shapes("model")

    def read(self, targets: Mapping[str, Tensor]) -> None:
        """Fill the targets with the stored tensors of the same names."""
        self.checkpoint.read("model", targets)

    def construct(self, model_config: ModelConfig, given: ModelArgument = None) -> nn.Module:
        """Return a model that has room for the stored weights, with its initial values."""
        return construct_model(model_config, self.vocab_size, given)

    def load_into(self, model: nn.Module, strict: bool = True) -> None:
        """Fill a model's tensors. Unless `strict`, those that are not stored keep their values."""
        added = getattr(model, "added_tensors", ())  # what a run has put on top of the stored model
        targets = {name: tensor for name, tensor in model.state_dict().items() if name not in added}
        stored = self.tensor_shapes()
        if strict:
            check_shapes(self.name, stored, {name: tuple(target.shape) for name, target in targets.items()})
        new = {name for name, target in targets.items() if stored.get(name) != target.shape}
        self.read({name: target for name, target in targets.items() if name not in new})
        if new:
            notice(f"Loaded all but {len(new)} of {len(targets)} tensors. One of those is {min(new)}.")

    def build(self, device: torch.device | str = "cpu", allow_changed_model: bool = False) -> Any:
        """Return the `LanguageModel` with its weights, in evaluation mode, unless its code has changed since."""
        from checkpoint.changed_code import check_code
        from model.self_check import cache_is_exact

        strict = not allow_changed_model
        with torch.random.fork_rng(devices=[]):
            model: Any = self.construct(self.shape)
            if getattr(model, "needs_probe", True):
                strict = strict and check_code(model, self, "--allow-changed-model")
                model.cache_is_exact = cache_is_exact(model)
        self.load_into(model.to(device), strict)
        model.tokenizer = self.tokenizer
        model.is_chat = self.is_chat
        model.trained_context = self.trained_context
        return model.eval()
