"""A run's training and validation corpora, what keeps them apart, and what the run stores about them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from config import UserError
from data.copies import CopyFilter, Keys
from data.corpus import Corpus
from data.held_out import HeldOut, HeldOutCorpus, choose_held_out, find_held_out
from data.opening import Opener
from data.ordered import validation_fingerprint
from data.records import Document, RecordFormat
from tokenizer import Tokenizer
from tokenizer.bpe import cut_text
from tokenizer.learning import count_entries

VERSION = 4  # of the rules for reading and holding out. `migration.py` knows the earlier ones.
BYTES_PER_TOKEN = 4  # a guess, for before there is a tokenizer
LEAST_COMPARED = 32_000_000  # characters of a capped validation set whose copies are looked for

Stored = Sequence[dict[str, Any]]  # what `Splits.state` gave


class Splits:
    """The corpora of a run. There are several training corpora only in a weighted mixture."""

    def __init__(
        self, record_format: RecordFormat, documents: Iterable[Any] | None = None, stored: Stored = ()
    ) -> None:
        """Open the data, or else `documents`. A corpus that is among the `stored` ones is read as it was then."""
        self.format = record_format
        self.stored = stored
        commits = {name: commit for entry in stored for name, commit in entry.get("commits", {}).items()}
        self.opener = Opener(record_format, commits)
        self.validation = self.opener.open_validation()
        self.train: list[Corpus] = []
        self.known: list[dict[str, Any]] = []  # each training corpus's stored entry, or an empty one
        self.older: dict[Corpus, Corpus] = {}  # for those that an older release began, as that one read them
        self.held_out: dict[Corpus, dict[str, HeldOut]] = {}
        self.kept_out: dict[str, int] = {}  # the cuts of all that this run, or one before it, has held out
        self.lines: dict[str, str] = {}  # of the start-up summary
        self._usable: dict[Corpus, list[Document]] = {}
        wanted = self.opener.training_sources(documents)
        for entries, name, weight in wanted:
            corpus: Any = self.opener.join(self.opener.open_training(entries, self.validation), name, weight)
            divided = corpus.divided() if corpus.holds_ids else [corpus]
            if len(divided) > 1 < len(wanted):
                raise UserError(f"{corpus.listings[0][0]} holds a weighted mixture, so it has to be the only source.")
            self.train += divided
            self.known += [self._recognise(each, entries) for each in divided]
        for corpus, entry in zip(self.train, self.known, strict=True):
            corpus.scale = entry.get("held_out_scale", 1.0 if entry else 1 / len(self.train))
        self.file_vocab_size = stored[0].get("file_vocab_size") if stored else None
        if self.token_corpora() and not self.file_vocab_size:
            self.file_vocab_size = count_entries(record_format.config.tokenizer.file if not stored else None)
        for corpus in self.token_corpora():
            corpus.vocab_size = self.file_vocab_size or corpus.vocab_size

    def _recognise(self, corpus: Corpus, entries: Any) -> dict[str, Any]:
        same = [entry for entry in self.stored if entry["fingerprint"] == corpus.fingerprint]
        entry = next((entry for entry in same if entry not in self.known), same[0] if same else {})
        older = [each.get("older") or each for each in ([entry] if entry else self.stored)]
        older = [each for each in older if each.get("version", 1) < VERSION]
        if older and not corpus.holds_ids:
            from data.migration import reopen

            for candidate in older:
                reopened = reopen(self.opener, entries, self.validation, candidate)
                if reopened:
                    self.older[corpus] = reopened
                    return entry or candidate
        return entry

    def hold_out(self) -> None:
        """Take validation data from the training corpora. What a run before has held out is preferred."""
        earlier = self._earlier_cuts()
        for corpus, entry in zip(self.train, self.known, strict=True):
            name = corpus.name if len(self.train) > 1 else ""
            if corpus.holds_ids:
                self.validation.append(corpus.hold_out(name))  # type: ignore[attr-defined]
                continue
            keys = Keys(corpus)
            if corpus in self.older:
                from data.migration import recover_held_out

                held_out = recover_held_out(self.older[corpus], entry.get("older") or entry, keys)
            else:
                cuts = entry.get("held_out") or earlier
                held_out = find_held_out(corpus.sample[0].content, keys, cuts)
                if not held_out or len(held_out) < min(len(cuts) / 2, 20):  # then it is other data
                    held_out = choose_held_out(corpus, keys)
            self.held_out[corpus] = held_out
            if held_out:
                self.validation.append(HeldOutCorpus(corpus, name, held_out.values()))
            else:
                self.lines["unscored"] = (
                    f"{corpus.name}, since the release that began the run did not record what it held out. "
                    "To score other text, give data.validation in a branch."
                )

    def _earlier_cuts(self) -> dict[str, int]:
        cuts: dict[str, int] = {}
        for entry in self.stored:
            if entry.get("version") == VERSION:
                cuts |= entry["kept_out"] | (entry["held_out"] or {})
        return cuts

    def leave_out_copies(self) -> None:
        """Keep what is scored, now or in a run before, out of every training corpus."""
        self.kept_out = self._earlier_cuts()
        for held_out in self.held_out.values():
            self.kept_out |= {name: each.cut for name, each in held_out.items()}
        copies = 0.0
        for corpus in (corpus for corpus in self.train if not corpus.holds_ids):
            own = {source.identity for source in corpus.sources}
            scored = [each for each in self.validation if not each.holds_ids]
            if not self.held_out:
                scored = [each for each in scored if not own <= {source.identity for source in each.sources}]
            is_overfitting = len(scored) < sum(not each.holds_ids for each in self.validation)
            if is_overfitting:
                self.lines["validation"] = (
                    "is the training data itself, so its loss shows only how well that is learned"
                )
            documents = chain.from_iterable(map(_compared_documents, scored))
            corpus.filter = CopyFilter(corpus, Keys(corpus), documents, {} if is_overfitting else self.kept_out)
            sample, fraction = corpus.sample
            results = [corpus.filter.apply(group) for group in corpus.groups(sample.content)]
            usable = self._usable[corpus] = [document for kept, _ in results for document in kept]
            found = sum(count for _, count in results)
            if found and sum(map(corpus.length, usable)) < sum(map(corpus.length, sample.content)) / 2:
                raise UserError(
                    f"Most of the text in {corpus.sources[0].name} copies the validation data. Give data.validation "
                    "other text, or for a test of overfitting name the very same file in both."
                )
            if not usable:
                raise corpus.empty_error()
            copies += found / (fraction or 1)
        if copies:
            self.lines["copies"] = f"{self._about()}{round(copies):,} training documents copy validation text: left out"

    def _about(self) -> str:
        return "" if all(corpus.holds_ids or corpus.sample[1] == 1 for corpus in self.train) else "about "

    def state(self) -> list[dict[str, Any]]:
        """Return what it takes to recognise each training corpus, and to hold out the same again."""
        state = []
        for corpus, entry in zip(self.train, self.known, strict=True):
            held_out = {name: each.cut for name, each in self.held_out.get(corpus, {}).items()}
            state.append(
                {
                    "fingerprint": corpus.fingerprint,
                    "weight": corpus.weight,
                    "version": VERSION,
                    "held_out_scale": corpus.scale,
                    "held_out": held_out or None,
                    "kept_out": {name: cut for name, cut in self.kept_out.items() if name not in held_out},
                    "commits": self.opener.commits,
                    "file_vocab_size": self.file_vocab_size,
                    "older": (entry.get("older") or entry) if corpus in self.older else None,
                }
            )
        return state

    def validation_state(self) -> dict[str, str]:
        """Return a fingerprint of the text that each validation set is scored on, by name."""
        return {corpus.name: validation_fingerprint(corpus) for corpus in self.validation}

    def token_corpora(self) -> list[Any]:
        """Return the corpora that consist of token files, those for training first."""
        return [corpus for corpus in (*self.train, *self.validation) if corpus.holds_ids]

    def usable_sample(self, corpus: Corpus) -> list[Document]:
        """Return what is trained on of a corpus's first shard."""
        return self._usable[corpus]

    def tokenizer_sample(self, cap: int) -> Iterator[str]:
        """Yield at most `cap` bytes of training text, shard by shard, in the proportions of the mixture."""
        for corpus in self._usable:
            room = cap * corpus.weight / sum(each.weight for each in self._usable)
            shards = (shard for section in range(corpus.sections) for shard in corpus.shards(section))
            for shard in shards:
                documents = chain.from_iterable(map(corpus.usable, corpus.groups(shard.content)))
                texts = [text for document in documents for text in self.format.texts(document)]
                size = sum(len(text.encode()) for text in texts)
                if size > room:
                    yield from _thinned(texts, room, room / size)
                    break
                yield from texts
                room -= size

    def _tokens_in(self, corpus: Corpus, tokenizer: Tokenizer | None) -> int:
        if corpus.holds_ids or tokenizer is None:
            return corpus.size // BYTES_PER_TOKEN
        documents = self._usable[corpus]
        probe = [each[:5000] if isinstance(each, str) else each for each in documents[:: len(documents) // 200 + 1]]
        tokens = self.format.count_tokens(probe, tokenizer)
        if isinstance(documents[0], str):
            return round(tokens / sum(map(len, probe)) * sum(map(len, documents)) / corpus.sample[1])
        return round(tokens / len(probe) * len(documents) / corpus.sample[1])

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """Estimate the tokens in one epoch."""
        if len(self.train) > 1 or not self.train[0].has_size:
            kind = "A mixture has no single epoch" if len(self.train) > 1 else "The size of a Hub stream is unknown"
            raise UserError(f"{kind}, so the run needs a length in training.max_steps or training.max_tokens.")
        return self._tokens_in(self.train[0], tokenizer)

    def tokens_before_repeat(self, tokenizer: Tokenizer | None = None) -> int | None:
        """Estimate how many tokens a run can read before any source repeats. None where that is not known."""
        sized = [corpus for corpus in self.train if corpus.has_size]
        if not sized:
            return None
        first = min(sized, key=lambda corpus: corpus.size / corpus.weight)
        return round(self._tokens_in(first, tokenizer) * sum(corpus.weight for corpus in self.train) / first.weight)

    def summary(self, tokenizer: Tokenizer, seq_len: int) -> dict[str, str]:
        """Return the data's lines of the start-up summary, from the first shards."""
        counts = dict.fromkeys(("documents", "bad records skipped", "rows cut to fit the context"), 0.0)
        for corpus, documents in self._usable.items():
            sample, fraction = corpus.sample
            cut = self.format.count_cut(documents, tokenizer, seq_len)
            for name, count in zip(counts, (len(documents), sample.bad, cut), strict=True):
                counts[name] += count / (fraction or math.inf)
        lines = {
            "data": self._about() + ", ".join(f"{round(count):,} {name}" for name, count in counts.items() if count)
        }
        lines["held out"] = f"{sum(map(len, self.held_out.values())):,} documents" if self.held_out else ""
        empty = [source.name for corpus in self.train for source in corpus.sources if not source.size]
        left_out = [*map(str, self.opener.left_out), *(f"{name} (empty)" for name in empty)]
        lines["left out"] = ", ".join(left_out[:5]) + (f" and {len(left_out) - 5:,} more" if left_out[5:] else "")
        texts = [
            text for each in self._usable.values() for document in each[:200] for text in self.format.texts(document)
        ]
        lines["tokenizer"] = tokenizer.describe_faults(texts)
        if any(entry and entry.get("version", 1) < VERSION for entry in self.known):
            lines["order"] = "new, from the same fraction of the epoch, since an older release began the run"
        return {name: line for name, line in (lines | self.lines).items() if line not in ("", "about ")}


def open_splits(record_format: RecordFormat, documents: Iterable[Any] | None = None, stored: Stored = ()) -> Splits:
    """Open a run's data, and keep what it scores apart from what it trains on."""
    splits = Splits(record_format, documents, stored)
    for corpus in splits.validation:  # a wrong key or an empty file should fail now, and not hours from now
        if not corpus.holds_ids and not list(islice(corpus.documents(), 1)):
            raise corpus.empty_error()
    if not splits.validation:
        splits.hold_out()
    splits.leave_out_copies()
    return splits


def _compared_documents(corpus: Corpus) -> Iterator[Document]:
    """Yield the documents that may be scored. A resume may change the caps, which should not change the batches."""
    cap = corpus.config.validation_max_bytes or 10 * (corpus.config.validation_max_tokens or math.inf)
    room = max(cap, LEAST_COMPARED)
    for document in corpus.documents():
        yield document
        room -= corpus.length(document)
        if room <= 0:
            return


def _thinned(texts: list[str], cap: float, fraction: float) -> Iterator[str]:
    """Yield evenly spaced pieces of the texts, which are this fraction of them."""
    room = 0.0
    for piece in (piece for text in texts for piece in cut_text(text, int(cap) // 128 + 1)):
        size = len(piece.encode())
        room += fraction * size
        if size <= room:
            yield piece
            room -= size
