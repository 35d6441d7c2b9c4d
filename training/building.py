"""The model of a run: built, checked against the weights that it starts from, placed on its device, and loaded."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from config import UserError, notice
from finetuning.lora import add_adapters, chat_token_ids, stored_name
from interop import StoredModel
from interop.milestones import check_exports
from interop.probe import custom_class, loss_is_unchanged, record_probe
from interop.transformers_model import TransformersModel
from launch import Plan, World
from launch.plan import ModelArgument, construct_model
from model import LanguageModel, Objective
from training.sharding import shard

INSIST = "training.allow_changed_model=true"


def build_objective(
    plan: Plan, given: ModelArgument, world: World, objective_class: type[Objective] = Objective
) -> tuple[Objective, dict[str, Any]]:
    """The model with its loss, and the probe that its checkpoints will hold.

    Every rank constructs the whole model in host memory from the same seed, so each parameter and buffer starts with
    the value that its constructor gave it.
    """
    config, base, precision = plan.config, plan.start.base, plan.precision
    torch.manual_seed(config.seed)
    model = construct_model(config.model, plan.description.vocab_size, base, given)
    if getattr(model, "vocab_size", plan.tokenizer.vocab_size) < plan.tokenizer.vocab_size:
        raise UserError(f"The model has {model.vocab_size} entries, but the tokenizer {plan.tokenizer.vocab_size}.")
    with torch.random.fork_rng(devices=[]):
        strict, probe = world.on_main(lambda: _check_and_probe(model, given, plan))

    if config.lora:
        add_adapters(model, config.lora, _trainable_tokens(plan))
    if isinstance(model, LanguageModel):
        model.recompute_blocks = config.runtime.activation_checkpointing
        model.tokenizer = plan.tokenizer
    objective = objective_class(model, settings=config.training).train()
    if config.runtime.strategy == "fsdp" and world.size > 1:
        shard(objective, precision, world)
    else:
        objective.to(precision.device)

    if base:
        weights = named_weights(model)
        if plan.start.checkpoint is None:  # adapters start afresh
            weights = {name: weight for name, weight in weights.items() if ".lora_" not in name}
        base.load_into(weights, strict)
    return objective, probe


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers, by the names that a checkpoint stores them under."""
    return {stored_name(name): tensor for name, tensor in model.state_dict().items()}


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters, by the names that a checkpoint stores them under."""
    return {stored_name(name): parameter for name, parameter in model.named_parameters()}


def _trainable_tokens(plan: Plan) -> list[int]:
    """The tokens whose rows train under LoRA. A run that is continued keeps those that it began with."""
    if plan.start.checkpoint is None:
        return chat_token_ids(plan.tokenizer) if plan.config.data.format == "chat" else []
    stored = (ids for name, ids in plan.start.checkpoint.read_adapters().items() if name.endswith(".lora_ids"))
    return next(stored, torch.empty(0)).long().tolist()


def _check_and_probe(model: nn.Module, given: ModelArgument, plan: Plan) -> tuple[bool, dict[str, Any]]:
    """Whether the stored tensors must be exactly the model's, and the model's probe."""
    check_exports(plan.config.training, model, plan.tokenizer)
    if isinstance(model, TransformersModel):  # no edit of model/ can change what it computes
        return True, {}
    base, config = plan.start.base, plan.config
    strict = base is None or _refuse_changed_model(model, given, plan, base)
    known = base.probe if base and base.model_config == config.model else None
    return strict, record_probe(model, config.model, config.training, plan.tokenizer.vocab_size, known)


def _refuse_changed_model(model: nn.Module, given: ModelArgument, plan: Plan, base: StoredModel) -> bool:
    """Unless the user insists. Returns whether the stored tensors must be exactly the model's."""
    # The comparison overwrites weights, and needs the stored settings, which may have another context length.
    scratch = construct_model(base.model_config, base.vocab_size, base, given)
    if scratch is model:
        scratch = copy.deepcopy(model).cpu()
    # Giving the Trainer another class together with init_from is a deliberate change.
    deliberate = given is not None and plan.start.checkpoint is None and custom_class(model) != base.custom_model
    insists = plan.config.training.allow_changed_model or deliberate
    new_parameters = sorted(dict(scratch.named_parameters()).keys() - base.weight_shapes().keys())
    base.refuse_changed_model(scratch, insists, INSIST)

    problem = None
    if plan.start.resumed and new_parameters:
        problem = f"The model now has a parameter that this run did not have, {new_parameters[0]}."
    elif plan.start.resumed and not loss_is_unchanged(scratch, plan.config.training, base.probe):
        problem = "The training loss is no longer the one that this run was trained with."
    if problem and not insists:
        raise UserError(f"{problem} Restore the code, or choose a new run_dir. To go on anyway, set {INSIST}.")
    if problem:
        notice(f"{problem} Going on, as asked.")
    return not (insists or base.can_compare(scratch))
