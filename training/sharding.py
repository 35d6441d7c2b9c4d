"""How ranks share a model: whole copies under DDP, or shards under FSDP2."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from checkpoint import is_sharded, local_part
from launch import World
from model import Block, Objective, Precision


def distribute(objective: Objective, strategy: str, precision: Precision, world: World) -> nn.Module:
    """Put the model on its device, and return the module whose backward pass averages the ranks' gradients."""
    if world.size == 1:
        return objective.to(precision.device)
    # A table that is trained by rows stays whole on every rank, and `average_gradients` sends only those rows.
    tables = [(name, each) for name, each in objective.named_modules() if getattr(each, "optimizer_role", "") == "rows"]
    if strategy == "ddp":
        ignored = [f"{name}.{key}" for name, table in tables for key in table.state_dict()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(objective, ignored)
        return DistributedDataParallel(objective.to(precision.device), gradient_as_bucket_view=True)
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    mesh = torch.distributed.init_device_mesh(precision.device.type, (world.size,))
    whole = {parameter for parameter in objective.parameters() if parameter.ndim == 0}  # FSDP cannot shard a scalar
    whole.update(parameter for _, table in tables for parameter in table.parameters())
    # Casting a block's inputs would round the rotary angles, and under fp16 the residual stream.
    policy = MixedPrecisionPolicy(precision.for_scoring.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = getattr(objective.model, "blocks", None)  # a `GPT` may have blocks of any class
    if not isinstance(blocks, nn.ModuleList):
        blocks = [module for module in objective.modules() if isinstance(module, Block)]
    for block in blocks:  # one at a time, since the whole model may not fit on the device
        fully_shard(block.to(precision.device), mesh=mesh, mp_policy=policy, ignored_params=whole)
    root: Any = fully_shard(objective.to(precision.device), mesh=mesh, ignored_params=whole)
    root._get_fsdp_state()._lazy_init()  # or else a block that is called first would take itself for the root
    return objective


def gradient_sync(module: Any, enabled: bool) -> AbstractContextManager[None]:
    """Unless `enabled`, a backward pass inside adds only to this rank's own gradients."""
    if is_sharded(module):
        module.set_requires_gradient_sync(enabled)
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not enabled else nullcontext()


def local_values(gradient: Tensor) -> Tensor:
    """Return the numbers that this rank holds of a whole, a sharded or a sparse gradient."""
    return gradient._values() if gradient.is_sparse else local_part(gradient)


def average_gradients(parameters: list[nn.Parameter], row_optimizers: list[Any], world: World) -> None:
    """Average the gradients that `distribute` leaves out: those of a table's rows, and under FSDP those of scalars."""
    if world.size == 1:
        return
    gradients = [local_values(each.weight.grad)[: each.row_count] for each in row_optimizers]
    if any(map(is_sharded, parameters)):
        gradients += [each.grad for each in parameters if each.ndim == 0 and each.grad is not None]
    for gradient in gradients:
        world.all_reduce_sum(gradient).div_(world.size)


def gradient_norm(gradients: list[Tensor], world: World) -> Tensor:
    """Return the norm of all gradients together. It is the same on every rank."""
    whole = [local_values(gradient) for gradient in gradients if not is_sharded(gradient)]
    shards = [local_values(gradient) for gradient in gradients if is_sharded(gradient)]
    norm = nn.utils.get_total_norm(whole)
    if not shards:
        return norm
    return (world.all_reduce_sum(nn.utils.get_total_norm(shards).square()) + norm.square()).sqrt()


def on_whole_matrices(function: Callable[..., Tensor], stack: Tensor, dtype: torch.dtype, parameter: Any) -> Tensor:
    """Gather a stack of matrices sharded like `parameter`, apply `function`, and return this rank's rows."""
    if not is_sharded(parameter):
        return function(stack, dtype)
    from torch.distributed.tensor import DTensor, Replicate, Shard  # slow to import

    mesh = parameter.device_mesh
    whole = torch.empty(len(stack), *parameter.shape, device="meta")
    by_rows = DTensor.from_local(stack, mesh, [Shard(1)], shape=whole.shape, stride=whole.stride())
    # Scattering a lone matrix, such as the head, would save no time, and pad the exchange to a copy for each rank.
    by_matrices = [Shard(0) if len(stack) > 1 else Replicate()]
    mine = function(by_rows.redistribute(mesh, by_matrices).to_local(), dtype).contiguous()
    done = DTensor.from_local(mine, mesh, by_matrices, shape=whole.shape, stride=whole.stride())
    return done.redistribute(mesh, [Shard(1)]).to_local()
