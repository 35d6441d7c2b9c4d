"""The training stream. Step N's batch depends on the data, the tokenizer, the seed and the batch shape alone."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Self

import numpy as np

from config import notice
from data.corpus import Corpus
from data.cursor import BLOCK_TOKENS, Cursor, sequences_per_block, shuffled_sequences
from data.encoding import Encoder, Ranks, encode_groups
from data.packing import Batch, collate, pack_conversations, pack_texts
from data.shuffling import shuffled_groups
from data.token_corpus import TokenCorpus
from data.token_feed import TokenFeed
from tokenizer import Tokenizer


class _TextFeed:
    """Gives the sequences of a corpus of text, as `TokenFeed` does for token files."""

    def __init__(self, sequences: Iterator[tuple[np.ndarray, Cursor]], cursor: Cursor) -> None:
        self.sequences, self.cursor, self.tokens = sequences, cursor, cursor.tokens

    def next_sequence(self) -> np.ndarray | None:
        """The next sequence, or None after the last epoch."""
        sequence, self.cursor = next(self.sequences, (None, self.cursor))
        self.tokens = self.cursor.tokens
        return sequence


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
        ranks: Ranks | None = None,
    ) -> None:
        """`shape` is (batch_size, seq_len). With no `epochs`, the stream is endless."""
        self.corpora, self.config, self.ranks = corpora, corpora[0].config, ranks
        self.batch_size, self.seq_len = shape
        self.cursors = list(cursors or [Cursor()] * len(corpora))
        workers = self.config.workers
        self.encoders = ThreadPoolExecutor(workers, "tokenize") if workers else None
        self.packer = ThreadPoolExecutor(1, "pack") if workers else None
        self.ahead: deque[Future[tuple[Batch, list[Cursor]] | None]] = deque()
        # Far enough ahead that training goes on while the next block is tokenized.
        self.depth = min(max(BLOCK_TOKENS // (self.batch_size * self.seq_len), 2), 64)
        self.reported_wrap = epochs is not None

        is_chat = self.config.format == "chat"
        pack = pack_conversations if is_chat else pack_texts
        versions = {corpus.version for corpus in corpora}
        encoders = {version: Encoder(tokenizer, self.seq_len, is_chat, version) for version in versions}
        self.feeds: list[_TextFeed | TokenFeed] = []
        for corpus, cursor in zip(corpora, self.cursors, strict=True):
            if isinstance(corpus, TokenCorpus):
                self.feeds.append(TokenFeed(corpus, tokenizer, self.seq_len, seed, cursor, epochs, ranks))
                continue
            groups = shuffled_groups(corpus, seed, cursor.window, cursor.group, epochs)
            ahead = round(workers * corpus.buffer_scale)
            encoded = encode_groups(groups, encoders[corpus.version], self.encoders, ahead, ranks)
            packed = pack(encoded, self.seq_len, cursor.offset)
            shuffled = shuffled_sequences(packed, cursor, sequences_per_block(corpus, self.seq_len), seed)
            self.feeds.append(_TextFeed(shuffled, cursor))

    def _make_batch(self) -> tuple[Batch, list[Cursor]] | None:
        sequences = []
        # A heap. The corpus that is furthest behind its fraction of the tokens gives the next sequence.
        queue = sorted((feed.tokens / self.corpora[index].weight, index) for index, feed in enumerate(self.feeds))
        for _ in range(self.batch_size):
            index = queue[0][1]
            feed = self.feeds[index]
            if (sequence := feed.next_sequence()) is None:
                break
            sequences.append(sequence)
            heapq.heapreplace(queue, (feed.tokens / self.corpora[index].weight, index))
        before, self.cursors = self.cursors, [feed.cursor for feed in self.feeds]
        wrapped = any(new.epochs - old.epochs > 1 for old, new in zip(before, self.cursors, strict=True))
        if wrapped and not self.reported_wrap:
            notice("The data has fewer tokens than one batch, so it wraps round and repeats within each step.")
            self.reported_wrap = True
        if not sequences:
            return None
        return collate(sequences, self.seq_len, self.config.isolates_documents), list(self.cursors)

    def __iter__(self) -> Self:
        return self

    def prefetch(self) -> None:
        """Keep the background busy, and wait until the next batch is ready."""
        while self.packer and len(self.ahead) <= self.depth:
            self.ahead.append(self.packer.submit(self._make_batch))
        wait(islice(self.ahead, 1))

    def __next__(self) -> tuple[Batch, list[Cursor]]:
        self.prefetch()
        made = self.ahead.popleft().result() if self.packer else self._make_batch()  # raises what the worker raised
        if made is None:
            raise StopIteration
        return made

    def close(self) -> None:
        """Stop the background threads."""
        if self.packer and self.encoders:
            # Ranks finish the batches under way, or one would wait for ever in an exchange that another has dropped.
            self.packer.shutdown(cancel_futures=self.ranks is None)
            self.encoders.shutdown(cancel_futures=True)


def stream_metrics(corpora: Sequence[Corpus], cursors: Sequence[Cursor]) -> dict[str, float]:
    """The `data/...` metrics at these cursors."""
    metrics: dict[str, float] = {
        "data/bad_records": sum(cursor.bad for cursor in cursors),
        "data/repaired_records": sum(cursor.repaired for cursor in cursors),
    }
    if corpora[0].config.format == "chat":
        metrics["data/truncated_conversations"] = sum(cursor.truncated for cursor in cursors)
    if len(corpora) == 1:
        return metrics | {"data/epochs": cursors[0].epochs}
    for corpus, cursor in zip(corpora, cursors, strict=True):
        metrics[f"data/{corpus.name}/epochs"] = cursor.epochs
        metrics[f"data/{corpus.name}/share"] = cursor.tokens / sum(cursor.tokens for cursor in cursors)
    return metrics
