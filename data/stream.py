"""The training batches. Step N's depends on the data, the tokenizer, the seed and the settings alone."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from itertools import repeat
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


@dataclass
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


class Prefetcher:
    """Runs an iterator on a thread, `depth` items ahead of its reader."""

    def __init__(self, items: Iterator[Any], depth: int) -> None:
        self.items = items
        self.depth = depth
        self.thread = ThreadPoolExecutor(1)
        self.futures: deque[Future] = deque()

    def fill(self) -> None:
        """Keep the thread busy, and wait until the next item is ready."""
        while len(self.futures) <= self.depth:
            self.futures.append(self.thread.submit(next, self.items, None))
        wait([self.futures[0]])

    def take(self) -> Any:
        """Return the next item, or None after the last. An error on the thread is raised here."""
        self.fill()
        return self.futures.popleft().result()


class CorpusStream:
    """Yields the rows of one corpus, and keeps `cursor` at the place after the latest."""

    def __init__(self, loader: ShardLoader, cursor: Cursor, seed: int, epochs: int | None) -> None:
        self.loader = loader
        self.corpus = loader.corpus
        self.cursor = replace(cursor)
        self.shards = Prefetcher(self._shards(seed, epochs), depth=min(1, self.corpus.config.workers))
        self.rows = self._rows()

    def _shards(self, seed: int, epochs: int | None) -> Iterator[tuple[int, Place, Shard]]:
        """Yield (epoch, place, shard) for each shard that has tokens, from the cursor on."""
        seq_len = self.loader.seq_len
        epoch = int(self.cursor.epochs)
        place = self.cursor.place or Place(seed, seq_len)
        if self.cursor.epochs > epoch and not self.cursor.place:
            from data.migration import find_place

            place = Place(seed, seq_len, *find_place(self.loader, seed, self.cursor.epochs))
        if not place.done:  # the shard has not been cut yet
            place = place._replace(seq_len=seq_len)
        while epochs is None or epoch < epochs:
            order = permutation(self.corpus.sections, place.seed, epoch).tolist()
            for section in range(place.section, len(order)):
                for shard in self.loader.shards(order[section], place.shard):
                    if len(shard.content.ids):
                        yield epoch, place, shard
                    place = Place(place.seed, seq_len, section, shard.number + 1)
                place = Place(place.seed, seq_len, section + 1)
            epoch += 1
            place = Place(seed, seq_len)

    def _rows(self) -> Iterator[np.ndarray]:
        cursor = self.cursor
        upcoming = self.shards.take()
        while upcoming:
            epoch, place, shard = upcoming
            if epoch == 0 and place.done == 0:
                cursor.bad += shard.bad
                cursor.repaired += shard.repaired
            for row, done, size in self._shuffled_rows(epoch, place, shard):
                cursor.tokens += row.shape[1]
                if done < size:
                    self._move_to(epoch, place._replace(done=done), shard, done / size)
                else:  # only the next shard tells whether this row ends the epoch
                    upcoming = self.shards.take()
                    if upcoming and upcoming[0] == epoch:
                        self._move_to(*upcoming)
                    else:
                        cursor.epochs = epoch + 1.0
                        cursor.place = None
                yield row

    def _shuffled_rows(self, epoch: int, place: Place, shard: Shard) -> Iterator[tuple[np.ndarray, int, int]]:
        """Yield (row, done, size) from `place` on. Both count targets, or documents where these are kept whole."""
        keys = (place.seed, epoch, place.section, place.shard)
        documents = shard.content.reordered(permutation(len(shard.content.lengths), *keys))
        long_row = self.corpus.format.as_row(documents, self.loader.tokenizer)
        seq_len = self.loader.seq_len
        size = len(documents.lengths) if self.corpus.format.keeps_whole else long_row.shape[1]
        start = min(place.done, size - 1)  # new validation data may have taken its copies out of the shard
        if self.corpus.format.keeps_whole:
            for row, first, end in pack_whole(long_row, documents.lengths, seq_len, start):
                self.cursor.truncated += int(documents.is_cut[first:end].sum())
                yield row, end, size
            return
        # Cut the tokens into sequences from a random offset, wrapping around. The incomplete sequence comes last.
        offset = permutation(place.seq_len, *keys, 1)[0]
        full = size // place.seq_len
        starts = offset + place.seq_len * np.append(permutation(full, *keys, 2), full)
        for done in range(start, size, seq_len):  # a branch with another seq_len reads across the sequences
            sequence, column = np.divmod(np.arange(done, min(done + seq_len, size)), place.seq_len)
            yield long_row.take(starts[sequence] + column, axis=1, mode="wrap"), done + seq_len, size

    def _move_to(self, epoch: int, place: Place, shard: Shard, of_shard: float = 0) -> None:
        of_epoch = (place.section + shard.start + of_shard * (shard.end - shard.start)) / self.corpus.sections
        self.cursor.epochs = epoch + min(of_epoch, 1 - 1e-9)  # only the last row ends an epoch
        self.cursor.place = place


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
        batch_size, seq_len = shape
        workers = corpora[0].config.workers
        self.pool = ThreadPoolExecutor(max(1, workers), "tokenize")
        self.streams = []
        for corpus, cursor in zip(corpora, cursors or [Cursor()] * len(corpora), strict=True):
            loader = ShardLoader(corpus, tokenizer, seq_len, cache, self.pool)
            self.streams.append(CorpusStream(loader, cursor, seed, epochs))
        batches = self._batches(corpora, seq_len, stages or repeat(Stage(1, seq_len, batch_size)))
        self.batches = Prefetcher(batches, depth=3 if workers else 0)
        self.prefetch = self.batches.fill  # waits until the next batch is ready

    def _batches(self, corpora: Sequence[Corpus], seq_len: int, stages: Iterable[Stage]) -> Iterator[Any]:
        owed = np.array([stream.cursor.owed for stream in self.streams])
        for stage in stages:
            weights = np.array([(stage.weights or {}).get(corpus.name, corpus.weight) for corpus in corpora], float)
            shares = weights / weights.sum()
            rows = []
            for _ in range(stage.batch_size):
                index = np.where(shares > 0, owed, -np.inf).argmax()  # the corpus that is furthest behind its share
                row = next(self.streams[index].rows, None)
                if row is None:
                    break
                rows.append(row)
                owed += shares * row.shape[1]
                owed[index] -= row.shape[1]
            if not rows:
                return
            cursors = [replace(stream.cursor, owed=float(owed[n])) for n, stream in enumerate(self.streams)]
            yield collate(rows, seq_len, corpora[0].config.isolates_documents), cursors

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Batch, list[Cursor]]:
        item = self.batches.take()
        if item is None:
            raise StopIteration
        return item

    def close(self) -> None:
        """Stop the background threads."""
        self.pool.shutdown(cancel_futures=True)
        self.batches.thread.shutdown(cancel_futures=True)
        for stream in self.streams:
            stream.shards.thread.shutdown(cancel_futures=True)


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
