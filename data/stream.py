"""The training batches. Step N's depends on the data, the tokenizer, the seed and the settings alone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from checkpoint import Stage
from data.batch import Batch, collate, pack_whole
from data.corpus import Corpus, Shard, permutation
from data.shards import Cache, ShardLoader
from tokenizer import Tokenizer


class Place(NamedTuple):
    """A place in an epoch. It keeps the `seed` and `seq_len` that fix the order, since a branch may change them."""

    seed: int
    seq_len: int
    section: int = 0  # in the epoch's order
    shard: int = 0  # in the section
    done: int = 0  # of the shuffled shard: its targets, or its documents if they are kept whole


@dataclass(frozen=True)
class Cursor:
    """How far a training corpus has been read. A run resumes exactly from it."""

    epochs: float = 0.0
    tokens: int = 0
    place: Place | None = None  # without one, the run goes on from the fraction in `epochs`
    owed: float = 0.0  # the tokens by which the corpus is behind its weight in a mixture
    truncated: int = 0
    bad: int = 0  # in one epoch, like `repaired`
    repaired: int = 0

    def to_json(self) -> dict[str, Any]:
        """Return the cursor as plain values."""
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read what `to_json` gave. Formats 1 to 3 had another order, so only their counts are kept."""
        counts = {name: stored[name] for name in ("epochs", "tokens", "truncated", "bad", "repaired")}
        place = Place(*stored["place"]) if stored.get("place") else None
        return cls(place=place, owed=stored.get("owed", 0.0), **counts)


class CorpusStream:
    """Yields the rows of one corpus, and keeps `cursor` at the place after the latest."""

    def __init__(
        self, loader: ShardLoader, cursor: Cursor, seed: int, epochs: int | None, pool: Executor | None
    ) -> None:
        self.loader = loader
        self.sections = loader.corpus.sections
        self.cursor = cursor
        self.start = Place(seed, loader.seq_len)
        self.epochs = epochs
        self.pool = pool
        self.rows = self._rows()

    def _shards(self, epoch: int, place: Place) -> Iterator[tuple[int, Place, Shard]]:
        """Yield (epoch, place, shard) for each non-empty shard from this place on."""
        while self.epochs is None or epoch < self.epochs:
            order = permutation(self.sections, place.seed, epoch).tolist()
            while place.section < self.sections:
                shard = self.loader.load(order[place.section], place.shard)
                if len(shard.content.ids):
                    yield epoch, place, shard
                following = (place.section + 1, 0) if shard.is_last else (place.section, place.shard + 1)
                place = Place(place.seed, self.start.seq_len, *following)
            epoch += 1
            place = self.start

    def _rows(self) -> Iterator[np.ndarray]:
        epoch = int(self.cursor.epochs)
        place = self.cursor.place
        fraction = 0.0  # of the first section
        if place is None:
            section, fraction = divmod(self.cursor.epochs % 1 * self.sections, 1)
            place = self.start._replace(section=int(section))
            if fraction and self.loader.corpus.has_size:
                texts = self.loader.corpus.shards(int(permutation(self.sections, place.seed, epoch)[place.section]))
                place = place._replace(shard=next(index for index, each in enumerate(texts) if each.end > fraction))
        shards = self._shards(epoch, place if place.done else place._replace(seq_len=self.start.seq_len))
        current = next(shards, None)
        while current:
            load_next: Callable[[], Any] = partial(next, shards, None)
            wait_for_next = self.pool.submit(load_next).result if self.pool else load_next
            epoch, place, shard = current
            if epoch == 0 and not place.done and not fraction:
                self._update(bad=self.cursor.bad + shard.bad, repaired=self.cursor.repaired + shard.repaired)
            skipped = (fraction - shard.start) / (shard.end - shard.start) if shard.start < fraction < shard.end else 0
            fraction = 0.0
            for row, done, size in self._shuffled_rows(shard, epoch, place, skipped):
                self._update(tokens=self.cursor.tokens + row.shape[1])
                if done < size:
                    self._move(epoch, place._replace(done=done), shard, done / size)
                else:
                    current = wait_for_next()
                    if current and current[0] == epoch:
                        self._move(epoch, current[1], current[2], 0)
                    else:
                        self._update(epochs=epoch + 1.0, place=None)
                yield row

    def _shuffled_rows(self, shard: Shard, epoch: int, place: Place, skipped: float) -> Iterator[tuple[Any, int, int]]:
        """Yield (row, done, size) for a shard's rows from `place` on, or after the fraction `skipped`."""
        keys = (place.seed, epoch, place.section, place.shard)
        encoded = shard.content.reordered(permutation(len(shard.content.lengths), *keys))
        whole = self.loader.corpus.format.as_row(encoded, self.loader.tokenizer)
        keeps_whole = self.loader.corpus.format.keeps_whole
        size = len(encoded.lengths) if keeps_whole else whole.shape[1]
        seq_len = self.loader.seq_len
        done = min(place.done or round(skipped * size), size - 1)
        if keeps_whole:
            for row, end in pack_whole(whole, encoded.lengths, seq_len, done):
                self._update(truncated=self.cursor.truncated + int(encoded.is_cut[done:end].sum()))
                done = end
                yield row, done, size
            return
        # The shard is a ring, which each epoch cuts at another offset. What is left over comes last.
        done = done if place.done else done - done % seq_len
        offset = int(permutation(place.seq_len, *keys, 1)[0])
        order = np.append(permutation(size // place.seq_len, *keys, 2), size // place.seq_len)
        for start in range(done, size, seq_len):
            sequence, column = np.divmod(np.arange(start, min(start + seq_len, size)), place.seq_len)
            yield whole.take(order[sequence] * place.seq_len + column + offset, 1, mode="wrap"), start + seq_len, size

    def _move(self, epoch: int, place: Place, shard: Shard, fraction: float) -> None:
        in_epoch = (place.section + shard.start + fraction * (shard.end - shard.start)) / self.sections
        self._update(epochs=epoch + min(in_epoch, 1 - 1e-9), place=place)  # only the last row ends an epoch

    def _update(self, **values: Any) -> None:
        self.cursor = replace(self.cursor, **values)


class BatchStream:
    """Yields each global batch with the cursors that resume after it. `close` it when done."""

    def __init__(
        self,
        corpora: Sequence[Corpus],
        tokenizer: Tokenizer,
        shape: tuple[int, int],
        seed: int,
        cursors: Sequence[Cursor] | None = None,
        epochs: int | None = None,
        cache: Cache | None = None,
        stages: Iterable[Stage] | None = None,
    ) -> None:
        """`shape` is (batch_size, seq_len), unless `stages` gives one for each batch. No `epochs` is endless."""
        self.corpora = corpora
        self.seq_len = shape[1]
        self.stages = iter(stages or repeat(Stage(1, shape[1], shape[0])))
        workers = corpora[0].config.workers
        sizes = {"tokenize": workers, "shards": len(corpora), "batches": 1}
        self.pools = {name: ThreadPoolExecutor(size, name) for name, size in sizes.items() if workers}
        self.ahead: deque[Future[tuple[Batch, list[Cursor]] | None]] = deque()
        self.streams = []
        for corpus, cursor in zip(corpora, cursors or [Cursor()] * len(corpora), strict=True):
            loader = ShardLoader(corpus, tokenizer, self.seq_len, cache, self.pools.get("tokenize"))
            self.streams.append(CorpusStream(loader, cursor, seed, epochs, self.pools.get("shards")))
        self.owed = np.array([stream.cursor.owed for stream in self.streams])

    def _make_batch(self) -> tuple[Batch, list[Cursor]] | None:
        stage = next(self.stages)
        weights = np.array([(stage.weights or {}).get(corpus.name, corpus.weight) for corpus in self.corpora], float)
        shares = weights / weights.sum()
        rows = []
        for _ in range(stage.batch_size):
            index = np.where(shares > 0, self.owed, -np.inf).argmax()  # the corpus that is furthest behind its share
            row = next(self.streams[index].rows, None)
            if row is None:
                break
            rows.append(row)
            self.owed += shares * row.shape[1]
            self.owed[index] -= row.shape[1]
        if not rows:
            return None
        cursors = [replace(each.cursor, owed=owed) for each, owed in zip(self.streams, self.owed.tolist(), strict=True)]
        return collate(rows, self.seq_len, self.corpora[0].config.isolates_documents), cursors

    def __iter__(self) -> Self:
        return self

    def prefetch(self) -> None:
        """Keep the background busy, and wait until the next batch is ready."""
        while self.pools and len(self.ahead) < 4:
            self.ahead.append(self.pools["batches"].submit(self._make_batch))
        wait(islice(self.ahead, 1))

    def __next__(self) -> tuple[Batch, list[Cursor]]:
        self.prefetch()
        made = self.ahead.popleft().result() if self.pools else self._make_batch()  # raises what the thread raised
        if made is None:
            raise StopIteration
        return made

    def close(self) -> None:
        """Stop the background threads."""
        for stream in self.streams:
            stream.loader.is_closed = True
        for pool in self.pools.values():
            pool.shutdown(cancel_futures=True)


def stream_metrics(corpora: Sequence[Corpus], cursors: Sequence[Cursor]) -> dict[str, float]:
    """Return the `data/` metrics. Counts that are 0 are left out."""
    counts = {
        "data/bad_records": sum(cursor.bad for cursor in cursors),
        "data/repaired_records": sum(cursor.repaired for cursor in cursors),
        "data/truncated_conversations": sum(cursor.truncated for cursor in cursors),
    }
    metrics: dict[str, float] = {name: value for name, value in counts.items() if value}
    if len(corpora) == 1:
        return metrics | {"data/epochs": cursors[0].epochs}
    for corpus, cursor in zip(corpora, cursors, strict=True):
        metrics[f"data/{corpus.name}/epochs"] = cursor.epochs
        metrics[f"data/{corpus.name}/share"] = cursor.tokens / max(1, sum(cursor.tokens for cursor in cursors))
    return metrics
