"""A model on disk, in whatever format, whose weights have not been read yet."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from checkpoint import Checkpoint
from config import GenerationConfig, ModelConfig, UserError, notice, read_json
from interop import probe as probing
from interop.stock import stock_shapes
from interop.transformers_model import TransformersModel
from model import GPT, build_model
from tokenizer import Tokenizer

Shapes = dict[str, tuple[int, ...]]
ARCHITECTURE_FILE = "transformers.json"


@dataclass(frozen=True)
class StoredModel:
    """A stored model's settings and tokenizer, and the means to load its weights."""

    shape: ModelConfig
    vocab_size: int  # an imported model may have more rows than its tokenizer has entries
    tokenizer: Tokenizer
    generation: GenerationConfig
    load_weights: Callable[[Mapping[str, Tensor]], None]  # fills tensors that are named as in `GPT`
    checkpoint: Checkpoint | None = None
    name: str = "This model"
    probe: dict[str, Any] | None = None  # what its code computed; without one, it is taken to be stock
    shapes: Shapes | None = None  # of its tensors, if they are not the stock ones
    architecture: dict[str, Any] | None = None  # its settings in transformers, if our decoder cannot compute it

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """The model of a checkpoint."""
        config = checkpoint.config
        is_theirs = ARCHITECTURE_FILE in checkpoint.manifest["files"]
        return cls(
            shape=config.model,
            vocab_size=checkpoint.manifest["vocab_size"],
            tokenizer=checkpoint.tokenizer,
            generation=config.generation,
            load_weights=checkpoint.load_weights,
            checkpoint=checkpoint,
            name=str(checkpoint.path),
            probe=checkpoint.probe,
            shapes=checkpoint.shapes("model"),
            architecture=read_json(checkpoint.path / ARCHITECTURE_FILE) if is_theirs else None,
        )

    def files(self) -> dict[str, str]:
        """What the checkpoints of a run that starts from this model need in order to build it again."""
        return {ARCHITECTURE_FILE: json.dumps(self.architecture, indent=2)} if self.architecture else {}

    @property
    def custom_model(self) -> str | None:
        """The class from outside `model/` that it was trained with, if any."""
        return self.checkpoint.manifest.get("custom_model") if self.checkpoint else None

    def weight_shapes(self) -> Shapes:
        """The shape of each stored tensor, by name."""
        return self.shapes or stock_shapes(self.shape, self.vocab_size)

    def build(self, device: torch.device | str = "cpu", allow_changed_model: bool = False) -> GPT:
        """The model with its weights, in evaluation mode. It is refused if `model/` now computes something else."""
        if self.architecture:
            with torch.random.fork_rng(devices=[]):
                theirs = TransformersModel(self.shape, self.architecture)
            self.load_weights(theirs.to(device).state_dict())
            return theirs.eval()
        if self.custom_model and not allow_changed_model:
            raise UserError(
                f"{self.name} was trained with {self.custom_model}, which is not part of model/. Move it there, or "
                "build that model in Python and fill it with open_model(...).load_weights(model.state_dict())."
            )
        with torch.random.fork_rng(devices=[]):
            model = build_model(self.shape, self.vocab_size)
        strict = self.check_same_model(model, allow_changed_model, "--allow-changed-model")
        self.load_into(model.to(device).state_dict(), strict)
        return model.eval()

    def check_same_model(self, model: nn.Module, allow_changed_model: bool, how_to_allow: str) -> bool:
        """Refuse a model on the CPU that computes something else than the stored one did.

        This overwrites the tensors that loading would overwrite. It returns the `strict` argument of `load_into`.
        """
        stored, now = self.weight_shapes(), model.state_dict()
        probing.fill_with_noise(model, {name for name in now if stored.get(name) == getattr(now[name], "shape", None)})
        if self.probe and self.probe["logits"]:
            difference = probing.probe_difference(model, self.probe)
        elif self.probe is None and self.custom_model is None and isinstance(model, GPT):
            difference = probing.stock_difference(model, probing.QUICK_WORK)
        elif probing.custom_class(model) == self.custom_model:
            return not allow_changed_model  # the class's name is all that there is to compare
        else:
            difference = math.inf
        if difference <= probing.TOLERANCE:
            return False

        amount = f", by {difference:.1%} of the largest logit on a fixed input" if math.isfinite(difference) else ""
        origin = "the code that trained it" if self.probe or self.custom_model else "the stock architecture"
        problem = f"{self.name} was made for another model: today's model code differs from {origin}{amount}."
        if lacking := now.keys() - stored.keys():
            problem += f" The tensor {min(lacking)} is absent from the stored model."
        if not allow_changed_model:
            raise UserError(
                f"{problem} Restore that code (a run's provenance.jsonl has its commit and diff), or put your change "
                f"behind a model setting that is off by default. To load the weights anyway, use {how_to_allow}."
            )
        notice(f"{problem} Loading it anyway, as asked.")
        return False

    def load_into(self, targets: Mapping[str, Tensor], strict: bool) -> None:
        """Fill the targets. Unless `strict`, tensors that only one side has are passed over with a notice."""
        if strict:
            self.load_weights(targets)
            return
        keeps_adapters = any(".lora_" in name for name in targets)
        stored = {name: shape for name, shape in self.weight_shapes().items() if keeps_adapters or ".lora_" not in name}
        fitting = {name: target for name, target in targets.items() if stored.get(name) == target.shape}
        unused = {name: torch.empty(shape) for name, shape in stored.items() if name not in fitting}
        self.load_weights(fitting | unused)
        if new := targets.keys() - fitting.keys():
            notice(f"{len(new)} tensor(s) keep their initial values, since {self.name} lacks them. One is {min(new)}.")
        if unused:
            notice(f"{len(unused)} tensor(s) of {self.name} have no place in the model. One is {min(unused)}.")
