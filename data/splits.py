"""A run's training and validation corpora."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from config import DataConfig, SourceConfig, UserError
from data.corpus import Corpus
from data.held_out import hold_out
from data.opening import Opener, training_sources
from data.readers.memory import InMemory
from data.records import document_length, document_texts
from data.token_corpus import TokenCorpus
from tokenizer import Tokenizer

ESTIMATE_LENGTH = 8_000_000  # characters from which the size of an epoch is estimated
BYTES_PER_TOKEN = 4  # a guess, for before there is a tokenizer
FULL_BUFFERS = 2  # all sources of a mixture together take the memory of this many single corpora
LEAST_BUFFER_SCALE = 1 / 64  # a window then holds about one part

Stored = Sequence[dict[str, Any]]  # what `Splits.state` gave, or what version 0.1.0 stored in its place


@dataclass
class Splits:
    """The corpora of a run. There are several training corpora only in a weighted mixture."""

    train: list[Corpus]
    validation: list[Corpus]
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub data sets among them

    def state(self) -> list[dict[str, Any]]:
        """What `open_splits` needs to open each training corpus in the same way again."""
        return [
            {
                "fingerprint": corpus.fingerprint(),
                "weight": corpus.weight,
                "version": corpus.version,
                "buffer_scale": corpus.buffer_scale,
                "held_out_scale": corpus.held_out_scale,
                "commits": self.commits,
            }
            for corpus in self.train
        ]

    def token_corpora(self) -> list[TokenCorpus]:
        """The corpora that consist of token files, those for training first."""
        return [corpus for corpus in (*self.train, *self.validation) if isinstance(corpus, TokenCorpus)]

    def tokenizer_sample(self, cap: int) -> list[str]:
        """Text from across the training corpora, in the proportions of the mixture."""
        total = sum(corpus.weight for corpus in self.train)
        samples = (corpus.sample(max(1, int(cap * corpus.weight / total)))[0] for corpus in self.train)
        return [text for sample in samples for document in sample for text in document_texts(document)]

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """The tokens in one epoch, from a sample."""
        corpus, *others = self.train
        if others or not corpus.has_size:
            kind = "A mixture has no single epoch" if others else "The size of a Hub stream is unknown"
            raise UserError(f"{kind}, so the run needs a length in training.max_steps or training.max_tokens.")
        if isinstance(corpus, TokenCorpus):
            return corpus.count_targets()
        documents, covered = corpus.sample(ESTIMATE_LENGTH)
        probed = documents[:: len(documents) // 200 + 1]
        probe = [text[:5000] for document in probed for text in document_texts(document)]
        tokens_per_character = sum(map(len, tokenizer.encode_batch(probe))) / sum(map(len, probe))
        return round((sum(map(document_length, documents)) * tokens_per_character + 2 * len(documents)) / covered)

    def tokens_before_repeat(self, tokenizer: Tokenizer | None = None) -> int | None:
        """About how many tokens a run can read before any source repeats. None where that is not known."""

        def size(corpus: Corpus) -> int:
            return sum(source.size or 0 for source in corpus.sources)

        if not (sized := [corpus for corpus in self.train if corpus.has_size]):
            return None
        first = min(sized, key=lambda corpus: size(corpus) / corpus.weight)
        try:
            tokens = Splits([first], []).estimate_tokens(tokenizer) if tokenizer else size(first) // BYTES_PER_TOKEN
        except UserError:  # a bad record is reported when the run reaches it, after a checkpoint
            return None
        return round(tokens * sum(corpus.weight for corpus in self.train) / first.weight)


def open_splits(
    config: DataConfig,
    documents: Iterable[Any] | None = None,
    *,
    stored: Stored = (),
    tokenizer_file: str | None = None,
) -> Splits:
    """Open a run's data. `documents`, which are texts or records, take the place of `config.train`.

    A corpus that is among the `stored` ones of a checkpoint is read as it was then. The `tokenizer_file` is kept out
    of the data, even if it lies in a data folder.
    """
    opener = Opener(config, _stored_commits(stored), tokenizer_file)
    if documents is not None:
        source = InMemory(list(documents), "documents")
        source.text_key = config.text_key
        old = opener.join([source], "train", version=1)
        train = [old if _is_stored(old, stored) else opener.join([source], "train")]
        validation = _open_validation(opener, config.validation, train[0].version)
    else:
        wanted = training_sources(config)
        from_version_1 = [_open_as_version_1(opener, *each, stored) for each in wanted]
        validation = _open_validation(opener, config.validation, 1 if all(from_version_1) else Corpus.version)
        train = [
            old or opener.open_training(*each, validation) for old, each in zip(from_version_1, wanted, strict=True)
        ]
    _share_out_buffers(train, stored)
    return Splits(train, validation or hold_out(train), opener.commits)


def validation_corpora(sources: Any, config: DataConfig, *, stored: Stored = ()) -> list[Corpus]:
    """Open `sources`, which is anything that `data.validation` may be, as one corpus for each named set.

    With a checkpoint's `stored` corpora, they are read as that run read them.
    """
    version = max((entry.get("version", 1) for entry in stored), default=Corpus.version)
    return _open_validation(Opener(config, _stored_commits(stored)), sources, version)


def _open_validation(opener: Opener, sources: Any, version: int) -> list[Corpus]:
    if sources is None:
        return []
    named = sources if isinstance(sources, dict) else {"": sources}
    return [opener.open(entries, name, version=version) for name, entries in named.items()]


def _open_as_version_1(
    opener: Opener, entries: list[SourceConfig], name: str, weight: float, stored: Stored
) -> Corpus | None:
    """The corpus under the rules of version 1, if the checkpoint has read this very data under them."""
    has_separator = opener.config.separator or any(entry.separator for entry in entries)
    if has_separator or all(entry.get("version", 1) != 1 for entry in stored):
        return None
    with suppress(UserError):  # data that those rules cannot read is new. A real fault shows again under today's.
        corpus = opener.open(entries, name, weight, version=1)
        if _is_stored(corpus, stored):
            return corpus
    return None


def _is_stored(corpus: Corpus, stored: Stored) -> bool:
    return any(entry["fingerprint"] == corpus.fingerprint() for entry in stored)


def _stored_commits(stored: Stored) -> dict[str, str]:
    return {name: commit for entry in stored for name, commit in entry.get("commits", {}).items()}


def _share_out_buffers(train: list[Corpus], stored: Stored) -> None:
    """A known corpus keeps its sizes under new weights, since its cursor and its held-out text depend on them."""
    total = sum(corpus.weight for corpus in train)
    known = {entry["fingerprint"]: entry for entry in stored}
    for corpus in train:
        if known and (entry := known.get(corpus.fingerprint())):
            corpus.buffer_scale = entry.get("buffer_scale", 1.0)
            corpus.held_out_scale = entry.get("held_out_scale", 1.0)
        else:
            corpus.buffer_scale = min(1.0, max(LEAST_BUFFER_SCALE, FULL_BUFFERS * corpus.weight / total))
            corpus.held_out_scale = 1 / len(train)
