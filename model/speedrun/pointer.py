"""The pointer head (after Merity et al. 2016), which can copy a token from earlier in the context.

A position attends to the earlier ones and to a sink. Each earlier position votes for the token that followed it, and
p(token) = sink * softmax(token) + the votes for that token.
"""

import torch
from torch import Tensor, nn

from config.model import ModelConfig
from model.cache import LayerCache
from model.layers import Linear, RMSNorm, apply_together

WIDTH = 64  # of a query and of a key
SINK_LOGIT = 8.0  # as much as a perfect match gets at first
TINY = 1e-30  # keeps a logarithm and its gradient finite


class Pointer(nn.Module):
    """Computes the votes: for each position, the weights of the sink and of n - 1 tokens, and then their n ids."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.query = Linear(config.d_model, WIDTH)
        self.key = Linear(config.d_model, WIDTH)
        self.key.load_state_dict(self.query.state_dict())  # so that like contexts match from the first step
        self.query_norm = RMSNorm(WIDTH, config.norm_eps)
        self.key_norm = RMSNorm(WIDTH, config.norm_eps)
        self.sink = Linear(config.d_model, 1, std=0, role="other")

    def forward(self, hidden: Tensor, tokens: Tensor, positions: Tensor | None, cache: LayerCache | None) -> Tensor:
        """hidden states (batch, time, d_model) -> the same with the votes appended, in at least fp32"""
        dtype = torch.promote_types(hidden.dtype, torch.float32)  # which holds the ids exactly
        queries, keys, sink = apply_together(hidden, self.query, self.key, self.sink)
        queries = self.query_norm(queries) * WIDTH**-0.5
        keys = self.key_norm(keys)
        if cache is not None:
            keys, tokens = cache.extend(keys[:, None], tokens[:, None, :, None])
            keys = keys[:, 0]
            tokens = tokens[:, 0, :, 0]

        # Column j is the vote for token j, by the key before it. Column 0 has no such key, and serves as the sink.
        scores = (queries @ keys.roll(1, dims=1).mT).to(dtype)  # (batch, time, n)
        columns = torch.arange(keys.size(1), device=keys.device)
        own_column = columns[-hidden.size(1) :, None]
        is_masked = columns > own_column
        if positions is not None:
            is_masked = is_masked | (columns <= own_column - positions[:, :, None])
        scores = torch.where(columns == 0, SINK_LOGIT + sink.to(dtype), scores.masked_fill(is_masked, -torch.inf))
        ids = tokens[:, None].masked_fill(is_masked, 0).to(dtype)
        return torch.cat((hidden.to(dtype), scores.softmax(dim=-1), ids), dim=-1)


def mix_logits(logits: Tensor, votes: Tensor) -> Tensor:
    """The logarithms of the mixture's probabilities, (..., vocab_size)."""
    weights, ids = votes.chunk(2, dim=-1)
    from_softmax = weights[..., :1] * logits.to(votes.dtype).softmax(dim=-1)
    return (from_softmax.scatter_add(-1, ids[..., 1:].long(), weights[..., 1:]) + TINY).log()


def mix_losses(losses: Tensor, votes: Tensor, targets: Tensor) -> Tensor:
    """The mixture's loss for each of the targets (tokens,), from the softmax's. It needs no other entry's logit."""
    weights, ids = votes.chunk(2, dim=-1)
    is_sink = torch.arange(weights.size(1), device=weights.device) == 0
    chances = torch.where(is_sink, (-losses[:, None]).exp(), ids == targets[:, None])
    return -((weights * chances).sum(dim=-1) + TINY).log()
