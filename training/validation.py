"""Loss, perplexity and bits per byte over held-out text: weighted by token, unsmoothed, and without dropout."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from data import Corpus, OrderedBatches
from launch.world import World
from model import IGNORED, Precision
from model.interface import evaluating
from tokenizer import Tokenizer

MOST_LOST_TEXT = 0.001  # if a tokenizer drops more of the text, bits per byte would mislead


def validate(
    objective: torch.nn.Module,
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
    special_ids = torch.tensor(list(tokenizer.special_ids.values()))
    totals: Counter[str] = Counter()
    by_corpus: dict[str, float] = {}
    for corpus in corpora:
        batches = OrderedBatches(corpus, tokenizer, (shape[0] * world.size, shape[1]), limit)
        mine = torch.zeros(3, dtype=torch.float64)
        with evaluating(objective, precision):
            for whole in batches:  # each rank takes a part of each, since FSDP needs all to call the model
                rows = math.ceil(len(whole.tokens) / world.size)
                batch = whole.rows(world.rank * rows, rows, rows)
                on_device = batch.to(precision.device)
                losses = objective(on_device.tokens, on_device.targets, on_device.positions).cpu().double()
                text_losses = losses[~torch.isin(batch.targets, special_ids)]
                mine += torch.stack((losses.sum(), text_losses.sum(), (batch.targets != IGNORED).sum()))
        nats, text_nats, tokens = world.all_reduce_sum(mine).tolist()
        sums = {"nats": nats, "text_nats": text_nats, "lost_bytes": batches.lost}
        sums |= {"tokens": round(tokens), "bytes": batches.bytes, "documents": batches.documents}
        totals.update(sums)
        if corpus.name:
            by_corpus |= _metrics(sums, f"validation/{corpus.name}")
    return _metrics(totals, "validation") | by_corpus if corpora else {}


def _metrics(sums: Mapping[str, float], prefix: str) -> dict[str, float]:
    loss = sums["nats"] / sums["tokens"]
    metrics = {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
    if sums["lost_bytes"] < MOST_LOST_TEXT * sums["bytes"]:
        metrics["bits_per_byte"] = sums["text_nats"] / math.log(2) / sums["bytes"]
    metrics |= {count: sums[count] for count in ("tokens", "bytes", "documents")}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
