"""A run's training and validation corpora, and what the run stores about them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from config import DataConfig, UserError, is_main_process, notice
from data.checks import warn_about_data
from data.corpus import Corpus
from data.cursor import Cursor
from data.older_rules import Version1Opener, Version2Opener, keep_version, version_of
from data.opening import Opener, Stored, training_sources
from data.text.sampling import sample_bytes
from data.tokens.corpus import TokenCorpus
from tokenizer import Tokenizer
from tokenizer.bpe import read_backend
from tokenizer.learning import locate_tokenizer

BYTES_PER_TOKEN = 4  # a guess, for before there is a tokenizer
FULL_BUFFERS = 2  # all sources of a mixture together take the memory of this many single corpora
LEAST_BUFFER_SCALE = 1 / 64  # a window then holds about one part


@dataclass
class Splits:
    """The corpora of a run. There are several training corpora only in a weighted mixture."""

    train: list[Corpus]
    validation: list[Corpus]
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub data sets among them
    file_vocab_size: int | None = None  # of the tokenizer.file that foreign token files were written with

    def state(self) -> list[dict[str, Any]]:
        """What `open_splits` needs to open each training corpus in the same way again, and to hold out the same."""
        shared = {"commits": self.commits, "file_vocab_size": self.file_vocab_size}
        return [corpus.state() | shared for corpus in self.train]

    def validation_state(self) -> dict[str, str]:
        """A fingerprint of the text that each validation set is scored on, by name."""
        return {corpus.name: corpus.validation_fingerprint() for corpus in self.validation}

    def carry_over(
        self, stored: Stored, cursors: Sequence[Cursor], before: tuple[int, int], now: tuple[int, int]
    ) -> list[Cursor]:
        """Where each training corpus starts, after a checkpoint that has these `stored` corpora and `cursors`.

        `before` and `now` are the (seq_len, seed) of the checkpoint's run and of this one.
        """
        if identity(stored) != identity(self.state()):  # a new mixture counts its tokens afresh
            known = {entry["fingerprint"]: replace(at, tokens=0) for entry, at in zip(stored, cursors, strict=True)}
            if known and any(corpus.fingerprint() not in known for corpus in self.train):
                notice("Training data that the checkpoint does not know is read from its beginning.")
            cursors = [known.get(corpus.fingerprint(), Cursor()) for corpus in self.train]
        if before == now:
            return list(cursors)
        return [corpus.carry_over(cursor, before, now) for corpus, cursor in zip(self.train, cursors, strict=True)]

    def check(self, tokenizer: Tokenizer) -> None:
        """Refuse token files of another tokenizer, and print a notice about text that may be misread."""
        for corpus in self.token_corpora():
            corpus.check_tokenizer(tokenizer)
        if is_main_process():
            warn_about_data(self.train, tokenizer)

    def summary(self, tokenizer: Tokenizer, seq_len: int) -> dict[str, str]:
        """Start-up lines."""
        return {}

    def token_corpora(self) -> list[TokenCorpus]:
        """The corpora that consist of token files, those for training first."""
        return [corpus for corpus in (*self.train, *self.validation) if isinstance(corpus, TokenCorpus)]

    def tokenizer_sample(self, cap: int) -> list[str]:
        """At most `cap` bytes of text from across the training corpora, in the proportions of the mixture."""
        total = sum(corpus.weight for corpus in self.train)
        corpora = (corpus for corpus in self.train if not corpus.holds_token_ids)
        samples = (sample_bytes(corpus, max(1, int(cap * corpus.weight / total))) for corpus in corpora)
        return [text for sample in samples for text in sample]

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """The tokens in one epoch, from a sample."""
        corpus, *others = self.train
        if others or not corpus.has_size:
            kind = "A mixture has no single epoch" if others else "The size of a Hub stream is unknown"
            raise UserError(f"{kind}, so the run needs a length in training.max_steps or training.max_tokens.")
        return corpus.estimate_tokens(tokenizer)

    def tokens_before_repeat(self, tokenizer: Tokenizer | None = None) -> int | None:
        """About how many tokens a run can read before any source repeats. None where that is not known."""
        if not (sized := [corpus for corpus in self.train if corpus.has_size]):
            return None
        first = min(sized, key=lambda corpus: corpus.size / corpus.weight)
        try:
            tokens = first.estimate_tokens(tokenizer) if tokenizer else first.size // BYTES_PER_TOKEN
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

    A corpus that is among the `stored` ones of a run is read as it was then, and holds out the same documents. The
    `tokenizer_file` is kept out of the data, even if it lies in a data folder.
    """
    splits = _open_whole(config, documents, stored, tokenizer_file)
    if not splits.validation:
        records = {entry["fingerprint"]: entry.get("held_out") for entry in stored}
        splits.validation = _hold_out(splits.train, [records.get(corpus.fingerprint()) for corpus in splits.train])
    for corpus in splits.validation:
        corpus.fingerprint()  # from now on, a changed file can be told from one that is only written again
        corpus.sample(100_000)  # a wrong key or an empty file should fail now, and not hours from now
    return splits


def validation_corpora(sources: Any, config: DataConfig, *, stored: Stored = ()) -> list[Corpus]:
    """Open `sources`, which is anything that `data.validation` may be, as one corpus for each named set.

    With a run's `stored` corpora, they are read as that run read them.
    """
    corpora = opener_for(config, stored).open_validation(sources)
    for corpus in corpora:
        keep_version(corpus, version_of(stored))
    return corpora


def held_out_corpora(config: DataConfig, stored: Stored, tokenizer_file: str | None = None) -> list[Corpus]:
    """The documents that a stored run held out. If its training data has changed, they are looked for in it."""
    try:
        train = _open_whole(config, None, stored, tokenizer_file).train
        if len(train) != len(stored):
            raise UserError(f"It was trained on {len(stored)} sources, and data.train now has {len(train)}.")
        for corpus, entry in zip(train, stored, strict=True):
            if "held_out" in entry and entry["held_out"] is None:
                raise UserError("It had validation data of its own, and held nothing out.")
            if corpus.fingerprint() == entry["fingerprint"]:
                continue
            change = f"The training data in {corpus.sources[0].name} has changed since the run read it"
            if corpus.holds_token_ids or isinstance(entry.get("held_out"), list):
                raise UserError(f"{change}, and token files have no documents that could be found again.")
            if "held_out" not in entry:
                raise UserError(f"{change}, and the run is too old to have recorded which documents it held out.")
            notice(f"{change}. Looking for the documents that it held out.")
        return _hold_out(train, [entry.get("held_out") for entry in stored])
    except UserError as error:
        raise UserError(f"The run's held-out data is not at hand. {error} Give --data to score other text.") from None


def opener_for(config: DataConfig, stored: Stored) -> Opener:
    """The opener that reads the `stored` corpora by the rules that they began with."""
    return {1: Version1Opener, 2: Version2Opener}.get(version_of(stored), Opener)(config, stored)


def identity(stored: Stored) -> list[tuple[str, float]]:
    """What two runs share if they train on the same mixture."""
    return [(entry["fingerprint"], entry["weight"]) for entry in stored]


def _open_whole(
    config: DataConfig, documents: Iterable[Any] | None, stored: Stored, tokenizer_file: str | None
) -> Splits:
    """The splits, before anything is held out."""
    opener = (Version2Opener if version_of(stored) == 2 else Opener)(config, stored, tokenizer_file)
    old_opener = Version1Opener(config, stored)
    wanted, known = training_sources(config, documents), {entry["fingerprint"]: entry for entry in stored}
    old = [old_opener.open_if_stored(*each) for each in wanted]
    validation = (old_opener if all(old) else opener).open_validation(config.validation)
    train = [corpus or opener.open_training(*each, validation) for corpus, each in zip(old, wanted, strict=True)]
    if not all(corpus.fingerprint() in known for corpus in train):
        train = _restore_mixture(train)
    splits, total = Splits(train, validation, opener.commits), sum(corpus.weight for corpus in train)
    for corpus in train:
        # A known corpus keeps its sizes under new weights, since its cursor and its held-out text depend on them.
        if entry := known.get(corpus.fingerprint()):
            keep_version(corpus, version_of([entry]))
            corpus.buffer_scale = entry.get("buffer_scale", 1.0)
            corpus.held_out_scale = entry.get("held_out_scale", 1.0)
        else:
            corpus.buffer_scale = min(1.0, max(LEAST_BUFFER_SCALE, FULL_BUFFERS * corpus.weight / total))
            corpus.held_out_scale = 1 / len(train)
    for corpus in validation:
        keep_version(corpus, max(each.version for each in train))
    if token_corpora := splits.token_corpora():
        splits.file_vocab_size = stored[0].get("file_vocab_size") if stored else _count_entries(tokenizer_file)
        for corpus in token_corpora:
            corpus.file_vocab_size = splits.file_vocab_size
    return splits


def _restore_mixture(train: list[Corpus]) -> list[Corpus]:
    """The token files of a mixture that `prepare.py --tokenize` wrote get their weights, however they are named."""
    for corpus in (corpus for corpus in train if isinstance(corpus, TokenCorpus)):
        for folder, listed in corpus.listings.items():
            if len(listed) == 1:
                continue
            if len(train) > 1 or any(file.file.path.parent != folder for file in corpus.files):
                raise UserError(f"{folder} holds a weighted mixture, so it has to be the only source in data.train.")
            return [TokenCorpus(corpus.files_in(each), corpus.config, each["name"], each["weight"]) for each in listed]
    return train


def _hold_out(train: list[Corpus], records: list[Any]) -> list[Corpus]:
    """Take some data out of each training corpus, and return it as one validation corpus for each."""
    validation = [
        corpus.hold_out(corpus.name if len(train) > 1 else "", record)
        for corpus, record in zip(train, records, strict=True)
    ]
    cuts = {document: cut for corpus in train for document, cut in corpus.held_out.items()}
    for corpus in train:
        corpus.held_out = cuts  # so that a copy in another source of the mixture is not trained on either
    return validation


def _count_entries(tokenizer_file: str | None) -> int | None:
    """The vocabulary size of `tokenizer.file`, before the run appends its special tokens."""
    path = locate_tokenizer(tokenizer_file) if tokenizer_file else None
    return max(read_backend(path).get_vocab().values()) + 1 if path and path.exists() else None
