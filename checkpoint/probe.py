"""The probe shows what a model's code computes: its logits and loss for fixed tokens, with fixed noise as its weights.

Each checkpoint stores a probe, and loading compares it with today's code. Noise serves better than the trained weights
would, since it makes every part matter from step 0, and since the probe is then the same for a whole run.
Stored probes depend on the noise, the tokens and the constants here, so changing those is a new checkpoint format.
"""

import copy
import inspect
import json
import math
import zlib
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from config import Config, TrainingConfig, UserError
from model import GPT, LanguageModel, Objective

if TYPE_CHECKING:
    from checkpoint.stored_model import ModelArgument, StoredModel

MOST_WORK = 5e11  # parameters times tokens, which takes a CPU a few seconds
TOLERANCE = 1e-3  # of the largest logit. Rounding differs between machines by a hundredth of this.
INSIST = "training.allow_changed_model=true"


def check_and_probe(
    model: nn.Module, base: "StoredModel | None", config: Config, vocab_size: int, resumes: bool, given: "ModelArgument"
) -> tuple[bool, str]:
    """Refuse to start a run from weights that other code has trained, unless the user insists.

    Returns the `strict` argument of `base.load_into`, and the `probe.json` of the run's checkpoints.
    """
    if not getattr(model, "needs_probe", True):
        return True, "{}"
    strict = True
    if base:
        # Giving the Trainer another class together with init_from is a deliberate change.
        is_new_run = not (resumes or config.training.resume_from)
        is_deliberate = is_new_run and given is not None and custom_class(model) != base.custom_model
        insists = config.training.allow_changed_model or is_deliberate
        scratch = base.construct(base.shape, given)  # with the stored settings, which may have another context
        if scratch is model:
            scratch = copy.deepcopy(model).cpu()
        strict = not insists and base.check_code(scratch, INSIST)
        if resumes and not insists:
            _check_training_is_unchanged(scratch, base, config.training)
            if base.probe.get("logits"):
                return strict, json.dumps(base.probe)
    return strict, json.dumps(record_probe(model, config.model.seq_len, vocab_size, config.training))


def _check_training_is_unchanged(model: nn.Module, base: "StoredModel", training: TrainingConfig) -> None:
    remedy = f"Restore the code, or choose a new run_dir. To go on anyway, set {INSIST}."
    if new := dict(model.named_parameters()).keys() - base.tensor_shapes().keys():
        raise UserError(f"The model now has a parameter that this run did not have, {min(new)}. {remedy}")
    if base.probe.get("logits") and math.isfinite(base.probe["loss"]):
        loss = _probe_loss(model, min(map(int, base.probe["logits"])), base.probe["vocab_size"], training)
        if not math.isclose(loss, base.probe["loss"], rel_tol=5e-5):
            raise UserError(f"The training loss is no longer the one that this run was trained with. {remedy}")


def record_probe(model: nn.Module, seq_len: int, vocab_size: int, training: TrainingConfig) -> dict[str, Any]:
    """Probe a copy of the model, on its whole context if that is affordable, so that a sliding window shows."""
    affordable = int(MOST_WORK / sum(parameter.numel() for parameter in model.parameters()))
    length = min(seq_len, 4096, max(32, affordable))
    try:
        scratch = copy.deepcopy(model).cpu()
        fill_with_noise(scratch, scratch.state_dict())
        logits = probe_logits(scratch, spread_positions(length), vocab_size)
        loss = _probe_loss(scratch, length, vocab_size, training)
    except Exception:  # a model that needs its GPU has no probe, and is later known by its class and its tensors
        return {}
    return {"vocab_size": vocab_size, "logits": {str(length): logits.tolist()}, "loss": loss}


@torch.no_grad()
def fill_with_noise(model: nn.Module, names: Container[str]) -> None:
    """Overwrite the tensors that have these names with values that depend only on their name and shape."""
    # numpy promises never to change these numbers. Their count is prime, so that no two rows repeat.
    pool = torch.from_numpy(np.random.RandomState(0).standard_normal(262_147)).float()
    for name, tensor in model.state_dict().items():
        if name not in names or not torch.is_tensor(tensor):
            continue
        noise = pool.roll(zlib.crc32(name.encode())).repeat(math.ceil(tensor.numel() / len(pool)))
        noise = noise[: tensor.numel()].view(tensor.shape)
        if not tensor.is_floating_point():
            tensor.zero_()
        elif tensor.ndim < 2:  # above 1, which makes attention sharp enough to show a change in its scores
            tensor.copy_(1.3 + 0.15 * noise)
        else:
            tensor.copy_(noise.mul_(tensor.size(-1) ** -0.5))


def probe_tokens(length: int, vocab_size: int) -> Tensor:
    """Return fixed ids, (1, length)."""
    return torch.from_numpy(np.random.RandomState(0).randint(vocab_size, size=(1, length), dtype=np.int64))


def spread_positions(length: int) -> list[int]:
    """Return the last position of each eighth of a sequence."""
    return [(eighth * length - 1) // 8 for eighth in range(1, 9)]


@torch.no_grad()
def probe_logits(model: nn.Module, positions: list[int], vocab_size: int) -> Tensor:
    """Return the first 16 logits at each of these positions of the fixed tokens."""
    tokens = probe_tokens(positions[-1] + 1, vocab_size)
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if isinstance(model, LanguageModel):
            hidden = model.eval().decode(tokens)[0, positions]
            return model.project(20 * hidden)[:, :16].float()  # magnified, so that a cap on the logits shows
        return model.eval()(tokens)[0, positions, :16].float()


@torch.no_grad()
def _probe_loss(model: nn.Module, length: int, vocab_size: int, training: TrainingConfig) -> float:
    tokens = probe_tokens(min(length, 32), vocab_size)
    objective = Objective(model.requires_grad_(False), settings=training).eval()
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return objective(tokens, tokens.roll(-1), None, torch.ones(())).item()


def relative_difference(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference as a fraction of the largest expected value. NaNs must be in the same places."""
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return math.inf
    largest = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-6)
    return ((actual - expected).nan_to_num(0, 0, 0).abs().max() / largest).item()


def custom_class(model: nn.Module) -> str | None:
    """Return the name of the model's class or of a block's, if that class is defined outside `model/`."""
    if not isinstance(model, GPT):
        return type(model).__name__
    for module in (model, *model.blocks):
        kind = type(module).__bases__[-1] if hasattr(module, "unshard") else type(module)  # FSDP makes a subclass
        file = getattr(inspect.getmodule(kind), "__file__", None)  # a notebook has none
        if file is None or Path(inspect.getfile(GPT)).parent not in Path(file).parents:
            return kind.__name__
    return None
