"""Loss, perplexity and bits per byte over held-out text: weighted by token, unsmoothed, and without dropout."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from data import Corpus, OrderedBatches
from launch.world import World
from model import IGNORED, Precision
from model.interface import evaluating
from tokenizer import Tokenizer

MOST_LOST_TEXT = 0.001  # if a tokenizer drops more of the text, bits per byte would mislead


def validate(
    objective: nn.Module,
    corpora: Sequence[Corpus],
    tokenizer: Tokenizer,
    shape: tuple[int, int],
    precision: Precision,
    world: World,
    limit: int | None = None,
) -> dict[str, float]:
    """Return `validation/METRIC` for all corpora together, and `validation/NAME/METRIC` for each named one.

    `shape` is the (batch_size, seq_len) that one rank reads at a time. `limit` is the most documents of a corpus.
    """
    batch_size, seq_len = shape
    totals: Counter[str] = Counter()
    by_corpus: dict[str, float] = {}
    for corpus in corpora:
        batches = OrderedBatches(corpus, tokenizer, (batch_size * world.size, seq_len), limit)
        with evaluating(objective, precision):
            sums = _sum_losses(objective, batches, precision.device, world)
        totals.update(sums)
        if corpus.name:
            by_corpus |= _metrics(sums, f"validation/{corpus.name}")
    return _metrics(totals, "validation") | by_corpus if corpora else {}


def _sum_losses(objective: nn.Module, batches: OrderedBatches, device: torch.device, world: World) -> dict[str, float]:
    """Each rank takes a part of every batch, so all call the model equally often, as FSDP needs."""
    special_ids = torch.tensor(list(batches.tokenizer.special_ids.values()))
    sums = torch.zeros(3, dtype=torch.float64)
    for whole in batches:
        rows = math.ceil(len(whole.tokens) / world.size)
        batch = whole.rows(world.rank * rows, rows, rows)
        on_device = batch.to(device)
        losses = objective(on_device.tokens, on_device.targets, on_device.positions).cpu().double()  # (rows, time)
        text_losses = losses[~torch.isin(batch.targets, special_ids)]
        sums += torch.stack((losses.sum(), text_losses.sum(), (batch.targets != IGNORED).sum()))
    nats, text_nats, tokens = world.all_reduce_sum(sums).tolist()
    counts = {"tokens": round(tokens), "bytes": batches.bytes, "documents": batches.documents}
    return {"nats": nats, "text_nats": text_nats, "lost_bytes": batches.lost, **counts}


def _metrics(sums: Mapping[str, float], prefix: str) -> dict[str, float]:
    loss = sums["nats"] / sums["tokens"]
    metrics = {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
    if sums["lost_bytes"] < MOST_LOST_TEXT * sums["bytes"]:
        metrics["bits_per_byte"] = sums["text_nats"] / math.log(2) / sums["bytes"]
    metrics |= {count: sums[count] for count in ("tokens", "bytes", "documents")}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
