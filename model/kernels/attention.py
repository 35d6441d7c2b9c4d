"""`F.scaled_dot_product_attention`, by the fastest way that the device has."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

KERNEL_NAMES = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "memory-efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cuDNN",
}
BLOCK_QUERIES = 128
FP32_QUERIES = 64
KERNEL_KEYS = 512  # up to this length, torch's CPU kernel also computes the masked half
LONGEST_IN_BLOCKS = 8  # times `head_dim`. Blocks keep the attention weights, which must not outgrow what bf16 saves.


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """All are (batch, head, time, head_dim), and keys and values may have fewer heads. With no mask, it is causal."""
    time = queries.size(2)
    is_counted = not torch.compiler.is_compiling() and is_in_torch_dispatch_mode()  # by `count_costs`
    if queries.is_cpu and torch.is_grad_enabled() and mask is None and time == keys.size(2) and not is_counted:
        if suits_blocks(queries.device, queries.dtype, time, queries.size(3)):
            return attend_in_blocks(queries, keys, values, BLOCK_QUERIES, attend_by_products)
        if queries.dtype == torch.float32 and FP32_QUERIES < time <= KERNEL_KEYS:
            return attend_in_blocks(queries, keys, values, FP32_QUERIES, attend_by_kernel)
    return attend_by_kernel(queries, keys, values, mask)


def attend_by_kernel(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Attention by torch's fused kernel."""
    grouped = kernel_takes_groups(queries, mask)
    if not grouped:
        repeats = queries.size(1) // keys.size(1)
        keys = keys.repeat_interleave(repeats, dim=1)
        values = values.repeat_interleave(repeats, dim=1)
    causal = mask is None and queries.size(2) > 1  # a lone query is the newest, and sees every key
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=grouped)


def attend_by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attention by plain matrix products, which keeps its weights for the backward pass."""
    batch, kv_head, length, head_dim = keys.shape
    stacked = (queries * head_dim**-0.5).reshape(batch, kv_head, -1, head_dim)  # a group's heads share one product
    scores = (stacked @ keys.mT).view(*queries.shape[:3], length)  # (batch, head, query, key)
    weights = scores.masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return (weights.view(batch, kv_head, -1, length) @ values).view(*queries.shape[:3], -1)


def attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor, size: int, attend: Callable[..., Tensor]) -> Tensor:
    """Causal attention in which each block of `size` queries meets only the keys up to its own end."""
    attended = []
    for index, block in enumerate(queries.split(size, dim=2)):
        end = index * size + block.size(2)
        mask = torch.arange(end) <= torch.arange(index * size, end)[:, None]
        attended.append(attend(block, keys[:, :, :end], values[:, :, :end], mask))
    return torch.cat(attended, dim=2)


def suits_blocks(device: torch.device, dtype: torch.dtype, length: int, head_dim: int) -> bool:
    """Whether blocks of plain matmuls beat torch's kernel, as in bf16 training on a CPU."""
    return device.type == "cpu" and dtype == torch.bfloat16 and length <= LONGEST_IN_BLOCKS * head_dim


def kernel_takes_groups(queries: Tensor, mask: Tensor | None) -> bool:
    """Whether a fused kernel takes fewer key heads than query heads. If none does, one may take repeated keys."""
    if queries.is_cpu:
        return True
    kernel = attention_kernel(queries.device, queries.dtype, queries.size(3), masked=mask is not None, grouped=True)
    return kernel != "math"


def attention_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, masked: bool, grouped: bool) -> str:
    """The kernel that torch picks for such a call. It depends on the card, on torch's version and on its build."""
    if device.type == "mps":  # which has no fused backward
        return "math"
    needs_gradient = torch.is_grad_enabled()
    queries = torch.empty(1, 2, 128, head_dim, device=device, dtype=dtype, requires_grad=needs_gradient)
    keys = queries[:, :1] if grouped else queries
    mask = torch.empty(1, 1, 128, 128, device=device, dtype=dtype) if masked else None
    choice = torch._fused_sdp_choice(queries, keys, keys, mask, is_causal=not masked, enable_gqa=grouped)
    return KERNEL_NAMES.get(choice, "math")


# All that `torch.compiler.assume_constant_result` does, without importing the compiler, which takes seconds.
attention_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]
