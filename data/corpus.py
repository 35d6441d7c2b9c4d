"""What text, chats and token files have in common: the interface `Corpus`, and reading its sources part by part."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np

from config import DataConfig, UserError, notice
from data.cursor import Cursor, Tally, WindowStart
from data.readers import BadRecord, Source
from data.records import Document, document_text, repair
from tokenizer import Tokenizer

FINGERPRINT_BYTES = 8_000_000
ALWAYS_TOLERATED = 10  # a fraction of very few records means little
CHECK_EVERY = 1024  # records between two checks that a file has not changed

# A training sequence, and a function that makes the cursor after it. Only the last of a batch is called, since making
# a cursor takes about as long as reading a sequence from a token file.
Placed = tuple[np.ndarray, Callable[[], Cursor]]


class Ranks(Protocol):
    """The processes that share the work of reading and tokenizing."""

    @property
    def rank(self) -> int:
        """This process's index."""

    @property
    def size(self) -> int:
        """The number of processes."""

    def all_gather(self, mine: Any) -> list[Any]:
        """Every process's value, in the order of the ranks."""


@dataclass(frozen=True)
class StreamSettings:
    """How a run wants its training sequences, and who helps to make them."""

    tokenizer: Tokenizer
    seq_len: int
    seed: int
    epochs: int | None  # None is endless
    ranks: Ranks | None
    pool: Executor | None
    shift: bool  # whether each epoch cuts text at other places

    def exchange(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` gives on each rank. A mistake that one rank finds stops them all together."""
        try:
            own = work()
        except UserError as error:
            own = error
        results = self.ranks.all_gather(own) if self.ranks else [own]
        if errors := [result for result in results if isinstance(result, UserError)]:
            raise errors[0]
        return results


@dataclass(eq=False)
class Counts:
    """What one pass in source order has covered."""

    tally: Tally = field(default_factory=Tally)
    documents: int = 0
    bytes: int = 0
    lost: float = 0  # about how many of the bytes the tokens do not stand for
    truncated: int = 0


class Corpus(ABC):
    """Several sources, read as one series of parts. `Corpus(...)` itself gives the subclass for `config.format`."""

    by_format: ClassVar[dict[str, type["Corpus"]]] = {}  # `opening.py` fills it
    holds_token_ids = False
    truncates = False  # whether a document that is longer than a sequence is cut short
    can_change_seq_len = False  # in the middle of an epoch
    version = 3  # of the rules for reading, which a run stores. `older_rules.py` has the earlier ones.
    fingerprint_prefix = b"version 2"  # stored fingerprints depend on it

    def __new__(cls, sources: Sequence[Source], config: DataConfig, name: str, weight: float = 1.0) -> Any:
        return super().__new__(cls.by_format[config.format] if cls is Corpus else cls)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.sources, self.config, self.name  # for `copy` and `pickle`

    def __init__(self, sources: Sequence[Source], config: DataConfig, name: str, weight: float = 1.0) -> None:
        self.sources, self.config, self.name, self.weight = sources, config, name, weight
        self.held_out: dict[Document, int] = {}  # how many leading characters of each may be trained on
        self.held_out_record: Any = None  # what `hold_out` took, as plain values
        # In a mixture, a corpus gets only a fraction of the usual buffers, and of the held-out text.
        self.buffer_scale = self.held_out_scale = 1.0
        self.reported: set[str] = set()  # the notices so far. The corpora of a run share it.
        self.first_bad = self._fingerprint = ""

        counts = [source.parts for source in sources]
        self.first_parts = np.cumsum([0, *counts])
        self.parts = int(self.first_parts[-1])
        self.has_size = all(source.size is not None for source in sources)
        self.size = sum(source.size or 0 for source in sources)
        # The next three have the shape (parts,).
        sizes = [(source.size or 0) / max(source.parts, 1) if self.has_size else 1 for source in sources]
        part_sizes = np.repeat(sizes, counts)
        self.part_fractions = part_sizes / (part_sizes.sum() or 1)
        self.text_sizes = np.repeat([max(source.text_size(), 1) / max(source.parts, 1) for source in sources], counts)
        self.is_sequential = np.repeat([not source.can_seek for source in sources], counts)  # read from its start

    @abstractmethod
    def shuffled(self, cursor: Cursor, settings: StreamSettings) -> Iterator[Placed]:
        """The training sequences that follow `cursor`."""

    @abstractmethod
    def in_order(self, tokenizer: Tokenizer, seq_len: int, limit: int | None, counts: Counts) -> Iterator[np.ndarray]:
        """The validation sequences, within the caps in the settings and `limit` documents. It adds to `counts`."""

    @abstractmethod
    def hold_out(self, name: str, record: Any = None) -> "Corpus":
        """Move some data to a validation corpus: what an earlier `held_out_record` names, or else a new choice."""

    @abstractmethod
    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """The tokens that one epoch predicts."""

    @abstractmethod
    def describe(self, tokenizer: Tokenizer, seq_len: int, limit: int | None, unseen: set[Any]) -> dict[str, str]:
        """Statistics of the first `limit` documents, by name. Their `marks_of` are removed from `unseen`."""

    @abstractmethod
    def examples(self, tokenizer: Tokenizer, seq_len: int) -> Iterator[np.ndarray]:
        """The documents as encoded text, or the sequences where there are no documents."""

    @abstractmethod
    def validation_fingerprint(self) -> str:
        """A hash of what `in_order` covers, wherever it is stored."""

    def sample(self, cap: int) -> tuple[list[Document], float]:
        """About `cap` characters from all over the corpus, whatever the run's seed, and the fraction that they are."""
        return [], 0.0

    def carry_over(self, cursor: Cursor, before: tuple[int, int], now: tuple[int, int]) -> Cursor:
        """The same place, for a run whose (seq_len, seed) is `now`. It finishes the epoch in the order of `before`."""
        (seq_len, seed), epoch = before, int(cursor.epochs)
        start = replace(cursor, window=WindowStart(epoch), group=0, offset=0, row=0, epochs=float(epoch), inherited=())
        has_ended = cursor.epochs == epoch > cursor.window.epoch and not (cursor.row or cursor.inherited)
        if cursor == start or (has_ended and not self.can_change_seq_len):  # between two epochs
            return replace(start, order_seed=None)
        if now[0] != seq_len and not self.can_change_seq_len:
            raise UserError(
                f"model.seq_len was {seq_len} and is now {now[0]}, but the checkpoint is in the middle of an epoch of "
                f"{self.sources[0].name}. The place in token files and in chats depends on seq_len, so data would be "
                "skipped or repeated. Keep seq_len, or start a new run from these weights with training.init_from."
            )
        inherited = (*cursor.inherited, (seq_len, seed, cursor.row)) if cursor.row else cursor.inherited
        order_seed = seed if cursor.order_seed is None else cursor.order_seed
        return replace(cursor, row=0, order_seed=order_seed, inherited=inherited)

    def state(self) -> dict[str, Any]:
        """What it takes to recognise this corpus, and to read it in the same way again."""
        return {
            "fingerprint": self.fingerprint(),
            "weight": self.weight,
            "version": self.version,
            "buffer_scale": self.buffer_scale,
            "held_out_scale": self.held_out_scale,
            "held_out": self.held_out_record,
        }

    def fingerprint(self) -> str:
        """A hash that recognises the data wherever it is stored."""
        if not self._fingerprint:
            digest = hashlib.sha256(self.fingerprint_prefix)
            for source in self.sources:
                digest.update(source.fingerprint(FINGERPRINT_BYTES // len(self.sources)) + source.text_key.encode())
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def source_of(self, part: int) -> tuple[Source, int]:
        """The source that a part belongs to, and the part's index in it."""
        owner = int(np.searchsorted(self.first_parts, part, side="right")) - 1
        return self.sources[owner], part - int(self.first_parts[owner])

    def read(
        self, part: int, tally: Tally, skip: int = 0, seed: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Document, float]]:
        """The usable documents of a part, each with its record's index and the fraction of the part read so far.

        With a `seed`, a source may give the part's records in a shuffled order.
        """
        source, part = self.source_of(part)
        source.check_unchanged()
        for index, (number, record, fraction) in enumerate(source.read_from(part, skip, seed), skip):
            if index % CHECK_EVERY == CHECK_EVERY - 1:
                source.check_unchanged()
            try:
                raw = self.to_document(record, source.text_key)
            except BadRecord as problem:
                source.check_unchanged()  # the likelier cause
                self._note_bad(problem, partial(source.locate, part, number), tally)
                continue
            document = whole = repair(raw)
            if self.held_out:
                document = document[: self.held_out.get(document)]
            if document:
                yield index, document, fraction
            # Counted last, so that a reader who stops at a document has counted exactly what came before it.
            tally.records += 1
            tally.repaired += whole is not raw
        source.check_unchanged()

    def read_from(self, first_part: int, skip: int, tally: Tally) -> Iterator[tuple[int, int, Document]]:
        """The documents in source order from record `skip` of `first_part`, each with its part and its record."""
        for part in range(first_part, self.parts):
            for record, document, _ in self.read(part, tally, skip if part == first_part else 0):
                yield part, record, document

    def documents(self, tally: Tally | None = None) -> Iterator[Document]:
        """Every document, in source order."""
        tally = tally or Tally()
        yield from (document for _, _, document in self.read_from(0, 0, tally))
        self.check_bad_share(tally)

    def to_document(self, record: Any, text_key: str) -> Document:
        """The document in a record. Raises `BadRecord`."""
        return document_text(record, text_key)

    def check_bad_share(self, tally: Tally, complete: bool = True) -> None:
        """Stop if too many records are bad. Before the pass is `complete`, one bad stretch is not enough."""
        fraction = self.config.max_bad_share
        if tally.bad > max(ALWAYS_TOLERATED, fraction * max(tally.records, 0 if complete else 10_000)):
            raise UserError(
                f"{tally.bad} of {tally.records} records are bad, which is over data.max_bad_share ({fraction:.0%}). "
                f"The first is {self.first_bad}"
            )

    def report_once(self, message: str) -> None:
        """Print a notice, unless a corpus of this run already has."""
        if message not in self.reported:
            self.reported.add(message)
            notice(message)

    def empty_error(self) -> UserError:
        """The error for a corpus that has no documents."""
        names = ", ".join(source.name for source in self.sources[:3])
        return UserError(f"There is no usable document in {names}: every record is empty, bad or held out.")

    def _note_bad(self, problem: BadRecord, where: Callable[[], str], tally: Tally) -> None:
        """`where` is a function, since finding a line's number means reading the file up to it."""
        if self.config.on_bad_record == "error":
            raise UserError(f"{where()}: {problem}. Mend the record, or set data.on_bad_record to skip.")
        if not self.first_bad:
            self.first_bad = f"{where()}: {problem}."
            notice(f"Skipping bad records. The first is {self.first_bad}")
        tally.records += 1
        tally.bad += 1
        self.check_bad_share(tally, complete=False)
