"""`F.scaled_dot_product_attention`, by the fastest way that the device has."""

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
LONGEST_IN_BLOCKS = 8  # times `head_dim`. Blocks keep the attention weights, which must not outgrow what bf16 saves.


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """All are (batch, head, time, head_dim), and keys and values may have fewer heads. With no mask, it is causal."""
    trains_causally = torch.is_grad_enabled() and mask is None and queries.size(2) == keys.size(2)
    if trains_causally and suits_blocks(queries.device, queries.dtype, queries.size(2), queries.size(3)):
        return attend_in_blocks(queries, keys, values)
    grouped = kernel_takes_groups(queries, mask)
    if not grouped:
        repeats = queries.size(1) // keys.size(1)
        keys = keys.repeat_interleave(repeats, dim=1)
        values = values.repeat_interleave(repeats, dim=1)
    causal = mask is None and queries.size(2) > 1  # a lone query is the newest, and sees every key
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=grouped)


def attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal attention in which each block of queries meets only the keys up to its own end."""
    batch, heads, _, head_dim = queries.shape
    attended = []
    end = 0
    for block in (queries * head_dim**-0.5).split(BLOCK_QUERIES, dim=2):
        start = end
        end = start + block.size(2)
        stacked = block.reshape(batch, keys.size(1), -1, head_dim)  # the query heads of a group share one product
        scores = (stacked @ keys[:, :, :end].mT).view(batch, heads, -1, end)  # (batch, head, query, key)
        is_later = torch.arange(end) > torch.arange(start, end)[:, None]
        weights = scores.masked_fill(is_later, -torch.inf).softmax(dim=-1).view(batch, keys.size(1), -1, end)
        attended.append((weights @ values[:, :, :end]).view(batch, heads, end - start, -1))
    return torch.cat(attended, dim=2)


def suits_blocks(device: torch.device, dtype: torch.dtype, length: int, head_dim: int) -> bool:
    """In training on a CPU, torch's kernel gains little from bf16 units, and plain products gain much."""
    is_counted = not torch.compiler.is_compiling() and is_in_torch_dispatch_mode()  # FLOPs are those of any device
    return (
        device.type == "cpu" and dtype == torch.bfloat16 and length <= LONGEST_IN_BLOCKS * head_dim and not is_counted
    )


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
