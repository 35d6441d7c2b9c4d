"""Tells whether today's code computes what a stored model did: by its probe, or else as a stock Qwen3 or Llama."""

import copy
import math

import torch
from torch import Tensor, nn

from checkpoint.probe import custom_class, fill_with_noise, probe_logits, probe_loss
from checkpoint.stored_model import ModelArgument, StoredModel
from checkpoint.tensors import check_shapes
from config import ModelConfig, TrainingConfig, UserError
from model import GPT, build_model

TOLERANCE = 1e-3  # of the largest logit. Rounding differs between machines by a hundredth of this.
OVERRIDE = "training.allow_changed_model=true"

# The probe of a small stock model, as transformers computes it in tests/interop/test_stock.py.
STOCK_SHAPE = {"d_model": 32, "n_layers": 8, "q_head": 4, "kv_head": 2, "head_dim": 8, "d_ff": 48}
STOCK_SETTINGS = STOCK_SHAPE | {"rope_theta": 500.0, "norm_eps": 0.01}
STOCK_VOCABULARY = 64
STOCK_POSITIONS = [2**power - 1 for power in range(2, 13)]
STOCK_LOGITS = {  # the first one at each position, by (qk_norm, tie_embeddings)
    (True, True): [-5.279, -0.494, 12.981, -40.266, 31.892, 19.091, -31.281, 21.693, -6.76, 11.716, 9.087],
    (True, False): [-12.145, 24.009, 0.07, -9.704, 37.166, 48.127, -2.649, 62.13, 40.948, 68.498, 33.938],
    (False, True): [24.01, 30.745, 22.233, -31.944, 38.391, 18.974, -16.699, 15.451, -13.735, 3.869, 23.209],
    (False, False): [0.924, 23.371, 31.254, -36.549, 59.505, 29.207, 1.807, 54.188, 43.454, 65.8, 37.322],
}


def check_start(
    model: nn.Module, base: StoredModel, training: TrainingConfig, resumes: bool, given: ModelArgument
) -> bool:
    """Apply `check_code` to the start of a run. A resume also needs the same parameters and the same loss."""
    is_new_run = not (resumes or training.resume_from)
    is_deliberate = is_new_run and given is not None and custom_class(model) != base.custom_model
    if training.allow_changed_model or is_deliberate:
        return False
    scratch = base.construct(base.shape, given)  # with the stored settings, which may have another context
    if scratch is model:
        scratch = copy.deepcopy(model).cpu()
    strict = check_code(scratch, base, OVERRIDE)
    remedy = f"Restore the code, or choose a new run_dir. To go on anyway, set {OVERRIDE}."
    new = dict(scratch.named_parameters()).keys() - base.tensor_shapes().keys()
    if resumes and new:
        raise UserError(f"The model now has a parameter that this run did not have, {min(new)}. {remedy}")
    if resumes and base.probe.get("logits") and math.isfinite(base.probe["loss"]):
        loss = probe_loss(scratch, max(map(int, base.probe["logits"])), base.probe["vocab_size"], training)
        if not math.isclose(loss, base.probe["loss"], rel_tol=5e-5):
            raise UserError(f"The training loss is no longer the one that this run was trained with. {remedy}")
    return strict


def check_code(model: nn.Module, stored: StoredModel, override: str) -> bool:
    """Refuse a model on the CPU whose logits differ from the stored one's. This overwrites its weights.

    Returns `strict` for `load_into`, which is True where there were no logits to compare.
    """
    shapes = stored.tensor_shapes()
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    new = {name for name in wanted if shapes.get(name) != wanted[name]}
    origin = "the code that trained it"
    if stored.custom_model:
        origin += f", whose {stored.custom_model} was not part of model/"
    if stored.probe.get("logits"):
        length = max(map(int, stored.probe["logits"]))  # formats 2 and 3 also stored a shorter one
        fill_with_noise(model, shapes.keys() - new)
        logits = probe_logits(model, length, stored.probe["vocab_size"])
        difference = relative_difference(logits, torch.tensor(stored.probe["logits"][str(length)]))
    elif custom_class(model) or stored.custom_model or (stored.checkpoint and stored.checkpoint.version > 1):
        if custom_class(model) == stored.custom_model:
            return True
        difference = math.inf
    else:  # an imported model, or format 1
        origin = "the stock architecture"
        difference = difference_from_stock(stored.shape, are_additions_trained=False)
        if difference <= TOLERANCE:
            check_shapes(stored.name, shapes, {name: wanted.get(name, ()) for name in stock_names(stored.shape)})
    if difference <= TOLERANCE:
        return False
    absent = f" The tensor {min(new)} is absent from the stored model." if new else ""
    raise UserError(
        f"{stored.name} was made for another model: today's model code differs from {origin}.{absent} Restore that "
        f"code, or put your change behind a setting that is off by default. To load it anyway, use {override}."
    )


def stock_names(config: ModelConfig) -> set[str]:
    """Return our names for the tensors of the stock model that has these settings."""
    parts = ["attention_norm", "feed_forward_norm"]
    parts += [f"attention.{kind}_proj" for kind in "qkvo"]
    parts += [f"feed_forward.{kind}_proj" for kind in ("gate", "up", "down")]
    if config.qk_norm:
        parts += ["attention.q_norm", "attention.k_norm"]
    modules = ["embedding", "norm"] if config.tie_embeddings else ["embedding", "norm", "head"]
    modules += [f"blocks.{index}.{part}" for index in range(config.n_layers) for part in parts]
    return {f"{module}.weight" for module in modules}


def difference_from_stock(config: ModelConfig, are_additions_trained: bool) -> float:
    """Compare a narrow model that has these settings with the stock one, over the whole context and in every layer."""
    depth = STOCK_SHAPE["n_layers"]
    trials = [(depth, 0, max(config.seq_len, 4))]  # the layers, the first one that acts, and the length
    for first in range(depth, config.n_layers, depth):
        trials.append((config.n_layers, min(first, config.n_layers - depth), 128))
    differences = []
    for n_layers, first, length in trials:
        small = config.model_copy(update=STOCK_SETTINGS | {"n_layers": n_layers})
        positions = [position for position in STOCK_POSITIONS if position + 1 < 2 * length]
        try:
            with torch.random.fork_rng(devices=[]):
                model = build_model(small, STOCK_VOCABULARY)
            fill_with_noise(model, model.state_dict() if are_additions_trained else stock_names(small))
            _keep_blocks(model, range(first, first + depth))
            logits = probe_logits(model, positions[-1] + 1, STOCK_VOCABULARY, positions)[:, 0]
        except Exception:  # an edited model may fail in any way, and the stock one does not
            return math.inf
        expected = STOCK_LOGITS[config.qk_norm, config.tie_embeddings][: len(positions)]
        differences.append(relative_difference(logits, torch.tensor(expected)))
    return max(differences)


@torch.no_grad()
def _keep_blocks(model: GPT, kept: range) -> None:
    """Give the `kept` blocks the first ones' weights, and zero the others, which makes a stock block the identity."""
    weights = [copy.deepcopy(block.state_dict()) for block in model.blocks[: len(kept)]]
    for index, block in enumerate(model.blocks):
        if index in kept:
            block.load_state_dict(weights[index - kept.start])
        else:
            torch._foreach_zero_(list(block.parameters()))


def relative_difference(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference as a fraction of the largest expected value. NaNs must be in the same places."""
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return math.inf
    largest = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-6)
    return ((actual - expected).nan_to_num(0, 0, 0).abs().max() / largest).item()
