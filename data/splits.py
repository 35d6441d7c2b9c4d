"""A run's training and validation corpora, what keeps them apart, and what the run stores about them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from config import UserError
from data.copies import CopyFilter
from data.corpus import Corpus
from data.held_out import HeldOut, HeldOutCorpus, Keys, choose_held_out, find_held_out
from data.opening import Opener
from data.ordered import capped_documents, validation_fingerprint
from data.records import Document, RecordFormat
from data.sources import BYTES_PER_TOKEN
from tokenizer import Tokenizer
from tokenizer.bpe import cut_text

VERSION = 4  # of the rules for reading and holding out. `migration.py` knows the earlier ones.
# At least this many validation bytes are searched for copies, so that a small cap does not change the batches.
LEAST_COMPARED = 32_000_000

Entry = dict[str, Any]  # what a run stores about one training corpus: see `Splits.state`


class Splits:
    """The corpora of a run. There are several training corpora only in a weighted mixture."""

    def __init__(self, record_format: RecordFormat, documents: Iterable[Any] | None, stored: Sequence[Entry]) -> None:
        """Open the data, or else `documents`, and match it to an earlier run's `stored` corpora."""
        self.format = record_format
        self.opener = Opener(record_format, stored[0].get("commits") if stored else None)
        self.validation = self.opener.open_validation()
        self.train: list[Any] = []
        self.known: list[Entry] = []  # each training corpus's stored entry, or an empty one
        self.older: dict[str, tuple[Corpus, Entry]] = {}  # by name: a corpus as an older release read and stored it
        self.held_out: dict[str, dict[str, HeldOut]] = {}  # by the corpus's name and the document's hash
        self.samples: dict[Corpus, list[Document]] = {}  # what may be trained on, of each first shard
        self.lines: dict[str, str] = {}  # of the start-up summary
        self.cuts: dict[str, int] = {}  # `HeldOut.cut` by hash, for this run's and earlier ones' documents
        for entry in stored:
            if entry.get("version") == VERSION:
                self.cuts |= entry["kept_out"] | entry["held_out"]
        mixture = self.opener.training_sources(documents)
        for sources, name, weight in mixture:
            whole: Any = self.opener.join(self.opener.open_training(sources, self.validation), name, weight)
            for corpus in whole.divided(len(mixture) == 1) if whole.holds_ids else [whole]:
                self.train.append(corpus)
                self.known.append(self._recognise(corpus, sources, stored))
        for corpus, entry in zip(self.train, self.known, strict=True):
            corpus.scale = entry.get("held_out_scale", 1.0) if entry else 1 / len(self.train)

    def _recognise(self, corpus: Corpus, sources: Any, stored: Sequence[Entry]) -> Entry:
        """Return the stored entry that is about this corpus, or an empty one."""
        same = [entry for entry in stored if entry["fingerprint"] == corpus.fingerprint]
        same.sort(key=lambda entry: entry in self.known)  # a mixture may name the same data twice
        entry = same[0] if same else {}
        candidates = [entry.get("older") or entry] if entry else stored
        for older in candidates:
            if older.get("version", 1) < VERSION and not corpus.holds_ids:
                from data.migration import reopen

                reopened = reopen(self.opener, sources, self.validation, older)
                if reopened:
                    self.older[corpus.name] = (reopened, older)
                    return entry or older
        return entry

    def hold_out(self) -> None:
        """Take validation data from the training corpora. Prefer what an earlier run held out."""
        for index, corpus in enumerate(self.train):
            name = corpus.name if len(self.train) > 1 else ""
            if corpus.holds_ids:
                self.train[index], validation = corpus.hold_out(name)
                self.validation.append(validation)
                continue
            if corpus.name in self.older:
                from data.migration import recover_held_out

                found = recover_held_out(*self.older[corpus.name], Keys(corpus))
            else:
                cuts = self.known[index].get("held_out") or self.cuts
                found = find_held_out(corpus, corpus.sample.documents, cuts) if cuts else {}
                if not found or len(found) < min(len(cuts) / 2, 20):  # then it is other data
                    found = choose_held_out(corpus)
            self.held_out[corpus.name] = found
            if found:
                self.validation.append(HeldOutCorpus(corpus, name, found))
            else:
                self.lines["unscored"] = f"{corpus.name}: an older release did not record what it held out"
        for found in self.held_out.values():
            self.cuts |= {digest: each.cut for digest, each in found.items()}

    def leave_out_copies(self) -> None:
        """Keep this and earlier runs' validation text out of every training corpus."""
        validation = [corpus for corpus in self.validation if not corpus.holds_ids]
        config = self.format.config.data
        cap = max(LEAST_COMPARED, config.validation_max_bytes or 10 * (config.validation_max_tokens or math.inf))
        copies = 0.0
        for corpus, entry in zip(self.train, self.known, strict=True):
            if corpus.holds_ids:
                continue
            scored = [other for other in validation if self.held_out or not other.identities >= corpus.identities]
            tests_overfitting = scored != validation
            if tests_overfitting:
                self.lines["validation"] = "is the training data itself, so it shows only how well that is learned"
            compared = chain.from_iterable(capped_documents(other, cap) for other in scored)
            copy_filter = CopyFilter(corpus, compared, {} if tests_overfitting else self.cuts)
            corpus.usable = copy_filter.usable
            corpus.left_out = copy_filter.fingerprint
            usable = _usable(corpus, corpus.sample.documents)
            if copy_filter.copies and corpus.length(usable) < corpus.length(corpus.sample.documents) / 2 and not entry:
                raise UserError(
                    f"Most of the text in {corpus.sources[0].name} copies the validation data. Give data.validation "
                    "other text, or for a test of overfitting name the very same file in both."
                )
            if not usable:
                raise corpus.empty_error()
            self.samples[corpus] = usable
            copies += copy_filter.copies / (corpus.sample.fraction or 1)
        if copies:
            self.lines["copies"] = f"{self._about()}{round(copies):,} training documents copy validation text: left out"

    def _about(self) -> str:
        return "about " if any(corpus.sample.fraction < 1 for corpus in self.samples) else ""

    def state(self) -> list[Entry]:
        """Return what it takes to recognise each training corpus, and to hold out the same again."""
        state = []
        for corpus in self.train:
            held_out = {digest: each.cut for digest, each in self.held_out.get(corpus.name, {}).items()}
            entry = {
                "version": VERSION,
                "fingerprint": corpus.fingerprint,
                "weight": corpus.weight,
                "commits": self.opener.commits,
                "older": self.older[corpus.name][1] if corpus.name in self.older else None,
                "held_out_scale": corpus.scale,
                "held_out": held_out,
                "kept_out": {digest: cut for digest, cut in self.cuts.items() if digest not in held_out},
            }
            state.append(entry)
        return state

    def validation_state(self) -> dict[str, str]:
        """Return a fingerprint of the text that each validation set is scored on, by name."""
        return {corpus.name: validation_fingerprint(corpus) for corpus in self.validation}

    def token_corpora(self) -> list[Any]:
        """Return the corpora that consist of token files, those for training first."""
        return [corpus for corpus in (*self.train, *self.validation) if corpus.holds_ids]

    def tokenizer_sample(self, cap: int) -> Iterator[str]:
        """Yield at most `cap` bytes of training text, in the mixture's proportions. The last shard is thinned."""
        for corpus in self.samples:
            room = cap * corpus.weight / sum(each.weight for each in self.samples)
            for shard in chain.from_iterable(map(corpus.shards, range(corpus.sections))):
                texts = corpus.texts(_usable(corpus, shard.content))
                size = sum(len(text.encode()) for text in texts)
                if size > room:
                    yield from _thinned(texts, room / size, int(room) // 128 + 1)
                    break
                yield from texts
                room -= size

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """Estimate the tokens in one epoch."""
        if len(self.train) > 1 or not self.train[0].has_size:
            kind = "A mixture has no single epoch" if len(self.train) > 1 else "The size of a Hub stream is unknown"
            raise UserError(f"{kind}, so the run needs a length in training.max_steps or training.max_tokens.")
        return self.tokens_before_repeat(tokenizer) or 0

    def tokens_before_repeat(self, tokenizer: Tokenizer | None = None) -> int | None:
        """Estimate how many tokens a run can read before any source repeats. None where that is not known."""
        sized = [corpus for corpus in self.train if corpus.has_size]
        if not sized:
            return None
        corpus = min(sized, key=lambda each: each.size / each.weight)  # the first to repeat
        tokens = corpus.size / BYTES_PER_TOKEN
        if tokenizer and corpus in self.samples:
            documents = self.samples[corpus]
            probe = documents[:: len(documents) // 200 + 1]
            of_sample = len(probe) / len(documents)
            if isinstance(probe[0], str):
                probe = [text[:5000] for text in probe]
                of_sample = corpus.length(probe) / corpus.length(documents)
            tokens = self.format.count_tokens(probe, tokenizer) / (of_sample * corpus.sample.fraction)
        return round(tokens * sum(each.weight for each in self.train) / corpus.weight)

    def summary(self, tokenizer: Tokenizer, seq_len: int) -> dict[str, str]:
        """Return the data's lines of the start-up summary, judging by the first shards."""
        counts = {"documents": 0.0, "bad records skipped": 0.0, "rows cut to fit the context": 0.0}
        texts = []
        for corpus, documents in self.samples.items():
            fraction = corpus.sample.fraction or math.inf
            counts["documents"] += len(documents) / fraction
            counts["bad records skipped"] += corpus.sample.bad / fraction
            counts["rows cut to fit the context"] += self.format.count_cut(documents, tokenizer, seq_len) / fraction
            texts += corpus.texts(documents[:200])
        counts["held out"] = sum(map(len, self.held_out.values()))
        data = ", ".join(f"{round(count):,} {name}" for name, count in counts.items() if count)
        left_out = self.opener.left_out
        lines = {
            "data": self._about() + data if counts["documents"] else "",
            "left out": ", ".join(left_out[:5]) + (f" and {len(left_out) - 5:,} more" if left_out[5:] else ""),
            "tokenizer": tokenizer.describe_faults(texts),
        }
        if any(entry and entry.get("version", 1) < VERSION for entry in self.known):
            lines["order"] = "new, from the same fraction of the epoch, since an older release began the run"
        return {name: line for name, line in (lines | self.lines).items() if line}


def open_splits(
    record_format: RecordFormat, documents: Iterable[Any] | None = None, stored: Sequence[Entry] = ()
) -> Splits:
    """Open a run's data, and keep what it scores apart from what it trains on."""
    splits = Splits(record_format, documents, stored)
    for corpus in splits.validation:
        next(capped_documents(corpus, None))  # a wrong key or an empty file should fail now, and not hours from now
    if not splits.validation:
        splits.hold_out()
    splits.leave_out_copies()
    return splits


def _usable(corpus: Corpus, documents: list[Document]) -> list[Document]:
    return [document for group in corpus.groups(documents) for document in corpus.usable(group)]


def _thinned(texts: list[str], fraction: float, longest: int) -> Iterator[str]:
    """Yield this fraction of the texts, in evenly spaced pieces."""
    room = 0.0
    for text in texts:
        for piece in cut_text(text, longest):
            size = len(piece.encode())
            room += fraction * size
            if size <= room:
                yield piece
                room -= size
