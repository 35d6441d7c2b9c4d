"""The probe shows what a model's code computes: its logits and loss for fixed tokens, with fixed noise as its weights.

Each checkpoint stores a probe, and loading compares it with today's code. Noise serves better than the trained weights
would, since it makes every part matter from step 0, and since the probe is then the same for a whole run.
Stored probes depend on the noise, the tokens and the constants here, so changing those is a new checkpoint format.
"""

import copy
import inspect
import math
import zlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from checkpoint.tensors import is_sharded
from config import TrainingConfig
from model import GPT, LanguageModel, Objective
from model.interface import decode, evaluating, project

MOST_WORK = 5e11  # parameters times tokens, which takes a CPU a few seconds
TOLERANCE = 1e-3  # of the largest logit. Rounding differs between machines by a hundredth of this.


def record_probe(model: nn.Module, seq_len: int, vocab_size: int, training: TrainingConfig) -> dict[str, Any]:
    """Probe a copy of the model, on its whole context if that is affordable, so that a sliding window shows."""
    affordable = int(MOST_WORK / sum(parameter.numel() for parameter in model.parameters()))
    length = min(seq_len, 4096, max(32, affordable))
    vocab_size = min(vocab_size, length)  # so that a pointer has seen some of the ids whose logits are stored
    try:
        scratch = copy.deepcopy(model).cpu()
        fill_with_noise(scratch, scratch.state_dict())
        logits = probe_logits(scratch, length, vocab_size)
        loss = probe_loss(scratch, length, vocab_size, training)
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
        if not tensor.is_floating_point():  # int8 holds signs, and any other integer may be an index
            tensor.copy_(noise.sign() if tensor.dtype == torch.int8 else torch.tensor(0))
        elif tensor.ndim < 2:  # above 1, which makes attention sharp enough to show a change in its scores
            tensor.copy_(1.3 + 0.15 * noise)
        else:
            tensor.copy_(noise.mul_(tensor.size(-1) ** -0.5))


def probe_tokens(length: int, vocab_size: int) -> Tensor:
    """Return fixed ids, (1, length)."""
    return torch.from_numpy(np.random.RandomState(0).randint(vocab_size, size=(1, length), dtype=np.int64))


def probe_logits(model: nn.Module, length: int, vocab_size: int, positions: Sequence[int] = ()) -> Tensor:
    """Return the first 16 logits at these positions of the fixed tokens, or else at the end of each eighth."""
    tokens = probe_tokens(length, vocab_size)
    positions = positions or [(eighth * length - 1) // 8 for eighth in range(1, 9)]
    with evaluating(model), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        hidden = decode(model, tokens)[0, positions]
        if isinstance(model, GPT):
            model.head_input(hidden).mul_(20)  # so that a cap on the logits shows
        elif isinstance(model, LanguageModel):
            hidden.mul_(20)
        return project(model, hidden)[:, :16].float()


def probe_loss(model: nn.Module, length: int, vocab_size: int, training: TrainingConfig) -> float:
    """Return the training loss on the first of the fixed tokens."""
    tokens = probe_tokens(min(length, 32), vocab_size)
    objective = Objective(model.requires_grad_(False), training)
    with evaluating(objective), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return objective(tokens, tokens.roll(-1), None, torch.ones(())).item()


def custom_class(model: nn.Module) -> str | None:
    """Return the name of the model's class or of a block's, if that class is defined outside `model/`."""
    if not isinstance(model, GPT):
        return type(model).__name__
    for module in (model, *model.blocks):
        kind = type(module).__bases__[-1] if is_sharded(module) else type(module)  # FSDP makes a subclass
        file = getattr(inspect.getmodule(kind), "__file__", None)  # a notebook has none
        if file is None or Path(inspect.getfile(GPT)).parent not in Path(file).parents:
            return kind.__name__
    return None


def logits_agree(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two sets of logits differ by no more than rounding. NaNs must be in the same places."""
    margin = TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-6).item()
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=margin, equal_nan=True)
