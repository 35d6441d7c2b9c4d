"""Loss, perplexity and bits per byte over a corpus: weighted by token, unsmoothed, without dropout."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import torch
from torch import Tensor, nn

from config import notice
from data import OrderedBatches
from model import IGNORED, Precision
from model.interface import without_dropout

MOST_LOST = 0.001  # of the text. A tokenizer that loses more has an easier task, so its bits per byte would mislead.


@dataclass(frozen=True)
class Score:
    """The sums over a corpus, from which its metrics follow."""

    nats: float = 0.0  # of all tokens that have a target
    text_nats: float = 0.0  # of those that are not special
    tokens: int = 0
    bytes: int = 0
    documents: int = 0
    lost: float = 0.0  # about how many of the bytes the tokenizer has lost

    def __add__(self, other: "Score") -> "Score":
        return Score(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def metrics(self) -> dict[str, float]:
        """Loss, perplexity, bits per byte if the tokens stand for the whole text, and the counts."""
        loss, keeps_text = self.nats / self.tokens, self.lost < MOST_LOST * self.bytes
        return {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            **({"bits_per_byte": self.text_nats / math.log(2) / self.bytes} if keeps_text else {}),
            "tokens": self.tokens,
            "bytes": self.bytes,
            "documents": self.documents,
        }

    figures = metrics  # its earlier name


def summarise(scores: dict[str, Score]) -> dict[str, float]:
    """The metrics of all sets together, and of each named one as `name/metric`."""
    named = {f"{name}/{key}": value for name, score in scores.items() if name for key, value in score.metrics().items()}
    return sum(scores.values(), Score()).metrics() | named


@contextmanager
def evaluating(model: nn.Module, precision: Precision) -> Iterator[None]:
    """Inside, the model has no dropout and no gradients, and runs in the given precision."""
    with without_dropout(model), torch.no_grad(), precision.autocast():
        yield


def score_corpus(
    objective: nn.Module,
    batches: OrderedBatches,
    precision: Precision,
    rank: int = 0,
    ranks: int = 1,
    add_up: Callable[[Tensor], Tensor] = lambda totals: totals,
) -> Score:
    """Score a corpus. Each rank takes part of every batch, so all run the model equally often, as FSDP needs."""
    special_ids = torch.tensor(list(batches.tokenizer.special_ids.values()))
    totals = torch.zeros(3, dtype=torch.float64)
    with evaluating(objective, precision):
        for batch in batches:
            size = math.ceil(len(batch.tokens) / ranks)
            mine = batch.rows(rank * size, size, size)
            placed = mine.to(precision.device)
            losses = objective(placed.tokens, placed.targets, placed.positions).cpu().double()
            text_losses = losses[~torch.isin(mine.targets, special_ids)]
            totals += torch.stack((losses.sum(), text_losses.sum(), (mine.targets != IGNORED).sum()))
    if batches.tally.bad or batches.tally.repaired or batches.truncated:
        counts = f"{batches.tally.bad} bad records skipped, {batches.tally.repaired} repaired"
        notice(f"Validation data: {counts}, {batches.truncated} conversations truncated.")
    if batches.lost and batches.lost >= MOST_LOST * batches.bytes:
        batches.corpus.report_once(
            f"There are no bits per byte for {batches.corpus.sources[0].name}, since the tokenizer loses some of the "
            "text, which the model then does not have to predict. A byte-level tokenizer loses nothing."
        )
    nats, text_nats, tokens = add_up(totals).tolist()
    return Score(nats, text_nats, round(tokens), batches.bytes, batches.documents, batches.lost)
