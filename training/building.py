"""The model of a run: constructed, checked, and filled with the weights that it starts from."""

from typing import NamedTuple

import torch
from torch import nn

from checkpoint.probe import check_and_probe
from checkpoint.stored_model import ModelArgument
from config import UserError
from launch import Plan, World, addons
from model import LanguageModel
from model.self_check import check_model


class BuiltModel(NamedTuple):
    """A run's model, and what was found out about its code."""

    model: nn.Module
    probe: str  # the `probe.json` of its checkpoints
    self_check: str  # a line of the start-up summary


def build_run_model(plan: Plan, given: ModelArgument, world: World) -> BuiltModel:
    """Return the model with its starting weights, in host memory.

    Every rank constructs the whole model from the same seed, so each tensor starts as its constructor made it.
    """
    config = plan.config
    torch.manual_seed(config.seed)
    model = plan.start.construct(config.model, plan.description.vocab_size, given)
    if getattr(model, "vocab_size", plan.tokenizer.vocab_size) < plan.tokenizer.vocab_size:
        raise UserError(f"The model has {model.vocab_size} entries, but the tokenizer {plan.tokenizer.vocab_size}.")
    with torch.random.fork_rng(devices=[]):
        verdict = check_model(model, config, None if isinstance(given, nn.Module) else given)
        strict, probe = world.on_main(lambda: _check_and_probe(model, given, plan))
    addons.add_adapters(model, plan)
    if isinstance(model, LanguageModel):
        model.recompute_blocks = config.runtime.activation_checkpointing
        model.tokenizer = plan.tokenizer
        model.is_chat = plan.description.is_chat
        model.trained_context = plan.description.trained_context
    if plan.start.base:
        plan.start.base.load_into(model, strict)
    return BuiltModel(model, probe, verdict)


def _check_and_probe(model: nn.Module, given: ModelArgument, plan: Plan) -> tuple[bool, str]:
    addons.check_exports(plan.config, model, plan.tokenizer)
    resumes = plan.start.resumed is not None
    return check_and_probe(model, plan.start.base, plan.config, plan.tokenizer.vocab_size, resumes, given)
