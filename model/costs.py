"""A model's parameters, arithmetic and activations. They are counted while it runs, so an edit cannot outdate them."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from config import TrainingConfig
from model.interface import LanguageModel, decode
from model.objective import Objective
from model.sampled_softmax import draw_sample

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._grouped_mm)
CHOICES = (aten.topk, aten.sort)  # always run, since routing needs distinct indices
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
FORMULAS = {  # those that torch lacks, from the shapes of the arguments
    ATTENTION: lambda q, k, *_, **__: 4 * q.numel() * k[2],
    ATTENTION_BACKWARD: lambda gradient, q, k, *_, **__: 8 * q.numel() * k[2],
    aten._grouped_mm: lambda left, right, *_, **__: 2 * left.numel() * right[-1],
}
MOST_PARAMETERS = 2e11  # beyond this, not even one layer would fit into memory
LONGEST = 8192  # tokens. Beyond this, what a token costs is taken to grow in a straight line.


@dataclass
class Costs:
    """What a model costs in training. FLOPs and bytes are for one token of a full context."""

    parameters: int
    matrix_parameters: int  # the 2-D weights of its layers, without the tables and the head
    layers: int
    flops_per_token: int  # forward and backward, as in the PaLM paper: attention in full, and no recomputation
    width: int = 0  # of the hidden states
    vocab_size: int = 0
    eager_bytes: int = 0  # kept for the backward pass
    compiled_bytes: int = 0  # the same when compiled, which keeps only the results of products and of attention
    heads: int = 0  # of attention, in all layers together
    head_dim: int = 0
    is_counted: bool = False  # a model that cannot run on a CPU is charged six FLOPs for each parameter


def count_parameters(model: nn.Module) -> int:
    """Count all parameters, trainable or not."""
    return sum(parameter.numel() for parameter in model.parameters())


def copy_with_weights(model: nn.Module, weights: list[Tensor]) -> Any:
    """Copy a model to the CPU in fp32, with these tensors as its parameters. Its own weights are never read."""
    pairs = zip(model.parameters(), weights, strict=True)
    copies: dict[int, Any] = {id(old): nn.Parameter(new, new.requires_grad) for old, new in pairs}
    for buffer in model.buffers():
        copies[id(buffer)] = torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer.to("cpu", copy=True)
    copies[id(getattr(model, "tokenizer", None))] = None
    return copy.deepcopy(model, copies).float()


def count_costs(
    model: nn.Module,
    seq_len: int,
    dtype: torch.dtype = torch.float32,
    settings: TrainingConfig | None = None,
    softmax_sample: int | None = None,
) -> Costs:
    """Count a training pass over one sequence, loss included. The model may be on the meta device."""
    if seq_len > LONGEST:
        half = count_costs(model, LONGEST // 2, dtype, settings, softmax_sample)
        costs = count_costs(model, LONGEST, dtype, settings, softmax_sample)
        for name in ("flops_per_token", "eager_bytes", "compiled_bytes"):
            growth = max(getattr(costs, name) - getattr(half, name), 0)
            setattr(costs, name, getattr(costs, name) + round(2 * growth * (seq_len - LONGEST) / LONGEST))
        return costs
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = max(lists, key=count_parameters, default=nn.ModuleList([model]))
    matrices = sum(parameter.numel() for parameter in layers.parameters() if parameter.ndim == 2)
    parameters = count_parameters(model)
    costs = Costs(parameters, matrices, len(layers), flops_per_token=6 * parameters)
    if parameters > MOST_PARAMETERS:
        return costs

    weights = [torch.zeros(()).expand(each.shape).requires_grad_(each.requires_grad) for each in model.parameters()]
    tokens = torch.arange(seq_len)[None] % min(256, getattr(model, "vocab_size", 256))
    saved = set()  # the memory that `decode` keeps. The head keeps none, since it runs a chunk at a time.
    saving = saved_tensors_hooks(lambda tensor: saved.add(tensor.untyped_storage()), torch.as_tensor)
    fused = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])  # whatever the caller has turned off
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), fused:
            model = copy_with_weights(model, weights).train()
            sample = draw_sample(tokens, model.vocab_size, softmax_sample, 0, 0) if softmax_sample else None
            with _SkipArithmetic(), FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
                counter.mod_tracker.__exit__()  # its counts by module are slow, and fail in `autograd.grad`
                Objective(model, settings)(tokens, tokens, None, torch.ones(()), sample).backward()
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), _SkipArithmetic() as seen, saving:
                hidden = decode(model, tokens)
    except Exception:  # a user's model may need its GPU, for one
        return costs
    costs.flops_per_token = counter.get_total_flops() // seq_len
    costs.width = model.config.d_model if isinstance(model, LanguageModel) else hidden.size(-1)
    costs.vocab_size = getattr(model, "vocab_size", hidden.size(-1))
    costs.eager_bytes = sum(storage.nbytes() for storage in saved) // seq_len
    costs.compiled_bytes = seen.product_bytes // seq_len
    costs.heads = seen.heads
    costs.head_dim = seen.head_dim
    costs.is_counted = True
    return costs


class _SkipArithmetic(TorchDispatchMode):
    """Gives zeros for each large result, so that a model of any size runs in a moment and in little memory.

    The meta device would do that too, but a routed layer needs real indices. Here, small results are real.
    """

    def __init__(self) -> None:
        super().__init__()
        self.product_bytes = 0
        self.heads = 0
        self.head_dim = 0
        self.layouts: dict[str, Any] = {}  # each call's results on the meta device, which is slow
        self.memory: dict[int, np.ndarray] = {}  # by size. Pages that nothing touches take no memory.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(function, args, kwargs or {})
        if function.overloadpacket in PRODUCTS:
            self.product_bytes += result.nbytes
            return result if _is_large(result) else result.normal_()  # for a router to choose by
        if function.overloadpacket is ATTENTION:
            self.product_bytes += sum(tensor.nbytes for tensor in (*args[:3], result[0]))
            self.heads += args[0].size(1)
            self.head_dim = args[0].size(3)
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is aten._to_copy.default and args[0].numel() > 1 and not any(args[0].stride()):
            return torch.zeros((), dtype=kwargs.get("dtype")).expand(args[0].shape)  # autocast's copy of a weight
        if function is aten._grouped_mm.default:  # which the meta device takes only in bf16
            left, right, offsets = args[:3]
            groups = offsets.shape if left.ndim == right.ndim == 2 else ()
            return self._zeros_like(left.new_empty(*groups, left.size(-2), right.size(-1), device="meta"))
        leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, list) else [arg])]
        is_costly = function.overloadpacket in (*PRODUCTS, *FORMULAS) or any(map(_is_large, leaves))
        if function._schema.is_mutable and _is_large(leaves[0]):
            return args[0]
        if not is_costly or function.is_view or function._schema.is_mutable or function.overloadpacket in CHOICES:
            return function(*args, **kwargs)
        call = repr([function, kwargs, *((x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in leaves)])
        if call not in self.layouts:
            try:
                self.layouts[call] = function(*tree_map_only(Tensor, lambda x: x.to("meta"), args), **kwargs)
            except Exception:  # the result's shape depends on values
                return function(*args, **kwargs)
        return tree_map_only(Tensor, self._zeros_like, self.layouts[call])

    def _zeros_like(self, layout: Tensor) -> Tensor:
        if not _is_large(layout):
            return torch.zeros_like(layout, device="cpu")
        size = layout.untyped_storage().nbytes()
        if size not in self.memory:
            self.memory[size] = np.zeros(size, np.uint8)
        return torch.from_numpy(self.memory[size]).view(layout.dtype).as_strided(layout.shape, layout.stride())


def _is_large(value: Any) -> bool:
    """Indices, and a router's scores, which are a few numbers for each token, do not count as large."""
    if not isinstance(value, Tensor) or value.numel() <= 2**14:
        return False
    return value.numel() > (64 * max(value.shape) if value.is_floating_point() else 2**22)
