"""A model on disk whose weights have not been read yet. interop/ has subclasses for other people's formats."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from checkpoint.folder import Checkpoint
from checkpoint.probe import (
    TOLERANCE,
    custom_class,
    fill_with_noise,
    probe_logits,
    relative_difference,
    spread_positions,
)
from checkpoint.tensors import check_shapes
from config import GenerationConfig, ModelConfig, UserError, notice
from model import build_model
from tokenizer import Tokenizer

ModelArgument = nn.Module | Callable[[ModelConfig, int], nn.Module] | None  # what a `Trainer` may be given


def construct_model(config: ModelConfig, vocab_size: int, given: ModelArgument) -> nn.Module:
    """Return the model that was given to the `Trainer`, or else ours with its initial values."""
    return given if isinstance(given, nn.Module) else (given or build_model)(config, vocab_size)


@dataclass(frozen=True)
class StoredModel:
    """A stored model's settings and tokenizer, with the methods that check its code and load its weights."""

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
            is_chat=getattr(checkpoint.description, "is_chat", config.data.format == "chat"),
            trained_context=getattr(checkpoint.description, "trained_context", config.model.seq_len),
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

    def check_code(self, model: nn.Module, how_to_insist: str) -> bool:
        """Refuse a model on the CPU that computes something else than the stored one did. This spoils its weights.

        Returns whether the tensors must be exactly the stored ones, which is so where no logits could be compared.
        """
        stored = self.tensor_shapes()
        tensors = model.state_dict()
        origin = "the code that trained it"
        if self.probe.get("logits"):
            length = max(map(int, self.probe["logits"]))  # formats 2 and 3 also stored a shorter one
            fill_with_noise(model, self._fitting(tensors))
            logits = probe_logits(model, spread_positions(length), self.probe["vocab_size"])
            difference = relative_difference(logits, torch.tensor(self.probe["logits"][str(length)]))
        elif self.custom_model or custom_class(model) or (self.checkpoint and self.checkpoint.version > 1):
            if custom_class(model) == self.custom_model:
                return True
            difference = math.inf
        else:  # an imported model, or format 1
            from checkpoint.stock import difference_from_stock

            origin = "the stock architecture"
            difference = difference_from_stock(self.shape)
        if difference <= TOLERANCE:
            return False
        amount = f", by {difference:.1%} of the largest logit on a fixed input" if math.isfinite(difference) else ""
        new = tensors.keys() - stored.keys()
        absent = f" The tensor {min(new)} is absent from the stored model." if new else ""
        raise UserError(
            f"{self.name} was made for another model: today's model code differs from {origin}{amount}.{absent} "
            "Restore that code (a run's provenance.jsonl has its commit and diff), or put your change behind a model "
            f"setting that is off by default. To load the weights anyway, use {how_to_insist}."
        )

    def load_into(self, model: nn.Module, strict: bool = True) -> None:
        """Fill a model's tensors. Unless `strict`, those that are not stored keep their values."""
        added = getattr(model, "added_tensors", ())  # what this run has put on top of the stored model
        targets = {name: tensor for name, tensor in model.state_dict().items() if name not in added}
        if strict:
            check_shapes(self.name, self.tensor_shapes(), {name: tuple(each.shape) for name, each in targets.items()})
        fitting = self._fitting(targets)
        self.read(fitting)
        if new := targets.keys() - fitting.keys():
            notice(f"Loaded {len(fitting)} of {len(targets)} tensors. {min(new)}, for one, keeps its initial values.")

    def _fitting(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = self.tensor_shapes()
        return {name: each for name, each in tensors.items() if stored.get(name, ...) == getattr(each, "shape", None)}

    def build(self, device: torch.device | str = "cpu", allow_changed_model: bool = False) -> Any:
        """Return the `LanguageModel` with its weights, in evaluation mode, unless its code has changed since."""
        if self.custom_model and not allow_changed_model:
            raise UserError(
                f"{self.name} was trained with {self.custom_model}, which is not part of model/. Move it there, or "
                "build that model in Python and fill it with open_model(...).load_into(model)."
            )
        with torch.random.fork_rng(devices=[]):
            model: Any = self.construct(self.shape)
            strict = not allow_changed_model and self.check_code(model, "--allow-changed-model")
        self.load_into(model.to(device), strict)
        model.tokenizer = self.tokenizer
        model.is_chat = self.is_chat
        model.trained_context = self.trained_context
        return model.eval()
