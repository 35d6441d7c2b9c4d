"""A model on disk whose weights have not been read yet. interop/ has subclasses for other people's formats."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from checkpoint.folder import Checkpoint
from checkpoint.probe import custom_class, fill_with_noise, logits_agree, probe_logits, probe_loss
from checkpoint.tensors import read_tensors
from config import Config, GenerationConfig, ModelConfig, UserError, notice, read_json
from model.self_check import cache_is_exact
from model.variants import ModelArgument, construct_model
from tokenizer import Tokenizer

OVERRIDE = "training.allow_changed_model=true"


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
            probe=read_json(checkpoint.path / "probe.json") if checkpoint.version > 1 else {},
            custom_model=checkpoint.manifest.get("custom_model"),
            checkpoint=checkpoint,
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each stored tensor, by name."""
        return self.checkpoint.shapes("model")

    def read(self, targets: Mapping[str, Tensor]) -> None:
        """Fill the targets with the stored tensors of the same names."""
        read_tensors(self.checkpoint.path / "model", targets)

    def construct(self, model_config: ModelConfig, given: ModelArgument = None) -> nn.Module:
        """Return a model that has room for the stored weights, with its initial values."""
        return construct_model(model_config, self.vocab_size, given)

    def load_into(self, model: nn.Module, strict: bool = True) -> None:
        """Fill a model's tensors. Unless `strict`, those that are not stored keep their values."""
        added = getattr(model, "added_tensors", ())  # what a run has put on top of the stored model
        targets = {name: tensor for name, tensor in model.state_dict().items() if name not in added}
        stored = self.tensor_shapes()
        if strict:
            self._check_shapes(targets)
        new = {name for name, target in targets.items() if stored.get(name) != target.shape}
        self.read({name: target for name, target in targets.items() if name not in new})
        if new:
            notice(f"Loaded all but {len(new)} of {len(targets)} tensors. One of those is {min(new)}.")

    def build(self, device: torch.device | str = "cpu", allow_changed_model: bool = False) -> Any:
        """Return the `LanguageModel` with its weights, in evaluation mode, unless its code has changed since."""
        strict = not allow_changed_model
        with torch.random.fork_rng(devices=[]):
            model: Any = self.construct(self.shape)
            if getattr(model, "needs_probe", True):
                strict = strict and self.check_code(model, "--allow-changed-model")
                model.cache_is_exact = cache_is_exact(model)
        self.load_into(model.to(device), strict)
        model.tokenizer = self.tokenizer
        model.is_chat = self.is_chat
        model.trained_context = self.trained_context
        return model.eval()

    def check_start(self, model: nn.Module, config: Config, resumes: bool, given: ModelArgument) -> bool:
        """Apply `check_code` to the start of a run. A resume also needs the same parameters and the same loss."""
        training = config.training
        is_new_run = not (resumes or training.resume_from)
        is_deliberate = is_new_run and given is not None and custom_class(model) != self.custom_model
        if training.allow_changed_model or is_deliberate:
            return False
        scratch = self.construct(self.shape, given)  # with the stored settings, which may have another context
        if scratch is model:
            scratch = copy.deepcopy(model).cpu()
        strict = self.check_code(scratch, OVERRIDE)
        remedy = f"Restore the code, or choose a new run_dir. To go on anyway, set {OVERRIDE}."
        new = dict(scratch.named_parameters()).keys() - self.tensor_shapes().keys()
        if resumes and new:
            raise UserError(f"The model now has a parameter that this run did not have, {min(new)}. {remedy}")
        if resumes and self.probe.get("logits") and math.isfinite(self.probe["loss"]):
            loss = probe_loss(scratch, max(map(int, self.probe["logits"])), self.probe["vocab_size"], training)
            if not math.isclose(loss, self.probe["loss"], rel_tol=5e-5):
                raise UserError(f"The training loss is no longer the one that this run was trained with. {remedy}")
        return strict

    def check_code(self, model: nn.Module, override: str) -> bool:
        """Refuse a model on the CPU whose logits differ from the stored one's. This overwrites its weights.

        Return True if there were no logits to compare, so that `load_into` must match every name and shape.
        """
        stored = self.tensor_shapes()
        tensors = model.state_dict()
        new = {name for name, tensor in tensors.items() if stored.get(name) != tensor.shape}
        origin = "the code that trained it"
        if self.custom_model:
            origin += f", whose {self.custom_model} was not part of model/"
        if self.probe.get("logits"):
            length = max(map(int, self.probe["logits"]))  # formats 2 and 3 also stored a shorter one
            fill_with_noise(model, stored.keys() - new)
            logits = probe_logits(model, length, self.probe["vocab_size"])
            if logits_agree(logits, torch.tensor(self.probe["logits"][str(length)])):
                return False
        elif custom_class(model) or self.custom_model or (self.checkpoint and self.checkpoint.version > 1):
            if custom_class(model) == self.custom_model:
                return True
        else:  # an imported model, or format 1
            from checkpoint.stock import computes_stock, stock_names

            origin = "the stock architecture"
            if computes_stock(self.shape, are_additions_trained=False):
                self._check_shapes({name: tensors[name] for name in stock_names(self.shape) & tensors.keys()})
                return False
        absent = f" The tensor {min(new)} is absent from the stored model." if new else ""
        raise UserError(
            f"{self.name} was made for another model: today's model code differs from {origin}.{absent} Restore that "
            f"code, or put your change behind a setting that is off by default. To load it anyway, use {override}."
        )

    def _check_shapes(self, tensors: Mapping[str, Tensor]) -> None:
        stored = self.tensor_shapes()
        for name in sorted(stored.keys() | tensors.keys()):
            there = stored.get(name, "absent")
            here = tuple(tensors[name].shape) if name in tensors else "absent"
            if there != here:
                raise UserError(f"{self.name} does not fit the model: its {name} is {there}, and ours is {here}.")
