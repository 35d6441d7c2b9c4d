"""Grouped-query attention: several query heads share each key-value head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import ModelConfig
from model.cache import LayerCache
from model.norm import RMSNorm
from model.rotary import Rotation, rotate


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_width = width = config.head_width
        self.q_proj = nn.Linear(config.d_model, config.q_head * width, bias=False)
        self.k_proj = nn.Linear(config.d_model, config.kv_head * width, bias=False)
        self.v_proj = nn.Linear(config.d_model, config.kv_head * width, bias=False)
        self.o_proj = nn.Linear(config.q_head * width, config.d_model, bias=False)
        self.q_norm = RMSNorm(width, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(width, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_width)  # (batch, time, head, head_width)
        queries = rotate(self.q_norm(self.q_proj(x).view(heads)), rotation).transpose(1, 2)
        keys = rotate(self.k_norm(self.k_proj(x).view(heads)), rotation).transpose(1, 2)
        values = self.v_proj(x).view(heads).transpose(1, 2)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        return self.o_proj(attend(queries, keys, values, mask).transpose(1, 2).flatten(2))


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """All are (batch, head, time, head_width). With no mask, attention is causal."""
    grouped = kernel_takes_groups(queries, mask)
    if not grouped:
        repeats = queries.size(1) // keys.size(1)
        keys, values = keys.repeat_interleave(repeats, dim=1), values.repeat_interleave(repeats, dim=1)
    causal = mask is None and queries.size(2) > 1  # a lone query is the newest, and sees every key
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=grouped)


def kernel_takes_groups(queries: Tensor, mask: Tensor | None) -> bool:
    """On CUDA only flash attention does. Without it, expanded keys reach the memory-efficient kernel."""
    if not queries.is_cuda:
        return queries.is_cpu
    half = queries.dtype in (torch.float16, torch.bfloat16)
    return half and mask is None and torch.cuda.get_device_properties(queries.device).major >= 8


def visible_keys(positions: Tensor, cached: int) -> Tensor:
    """The mask (batch, 1, query, key) in which a token at position p sees itself and the p tokens before it."""
    keys = torch.arange(cached + positions.size(1), device=positions.device)
    distance = keys[cached:, None] - keys
    return ((distance >= 0) & (distance <= positions[:, :, None])).unsqueeze(1)
