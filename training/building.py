"""The model of a run, on its device and with its starting weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from checkpoint import local_part, shard_like
from config import ModelConfig, UserError
from model import GPT, Block, Objective
from training.lora import add_adapters, initial_adapter, stored_name
from training.parallel import World, shard
from training.plan import Plan

ModelArgument = nn.Module | Callable[[ModelConfig, int], nn.Module] | None


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    return {stored_name(name): tensor for name, tensor in model.state_dict().items()}


def custom_class(model: nn.Module) -> str | None:
    """The name of what makes this model other than the stock decoder."""
    if type(model) is not GPT:
        return type(model).__name__
    names = (type(block).__name__.removeprefix("FSDP") for block in model.blocks)  # sharding makes a subclass
    return next((name for name in names if name != Block.__name__), None)


@torch.no_grad()
def build_objective(plan: Plan, given: ModelArgument, device: torch.device, world: World) -> Objective:
    config = plan.config
    torch.manual_seed(config.seed)
    model: nn.Module
    if given is None:
        with torch.device("meta"):  # no storage yet, so that under FSDP no rank ever holds the whole model
            model = GPT(config.model, plan.vocab_size)
    else:
        model = (given if isinstance(given, nn.Module) else given(config.model, plan.vocab_size)).to(device)
        if getattr(model, "vocab_size", plan.vocab_size) < plan.tokenizer.vocab_size:
            raise UserError(f"The model has {model.vocab_size} entries, but the tokenizer {plan.tokenizer.vocab_size}.")
    if config.lora:
        add_adapters(model, config.lora)
    if isinstance(model, GPT):
        model.recompute_blocks = config.runtime.activation_checkpointing
    objective = Objective(model, config.training.label_smoothing).train()
    if config.runtime.strategy == "fsdp" and world.size > 1:
        shard(objective, world)
    if given is None:
        objective.to_empty(device=device)

    weights = named_weights(model)
    if plan.checkpoint:
        plan.checkpoint.load_weights(weights)
        return objective
    if plan.base:
        plan.base.load_weights({name: weight for name, weight in weights.items() if ".lora_" not in name})
        fresh = ((name, initial_adapter(name, weight.shape)) for name, weight in weights.items() if ".lora_" in name)
    else:
        fresh = model.initial_weights() if given is None and isinstance(model, GPT) else ()  # type: ignore[assignment]
    for name, whole in fresh:
        local_part(weights[name]).copy_(shard_like(weights[name], whole))
    return objective
