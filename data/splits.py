"""A run's training and validation corpora, what keeps them apart, and what the run stores about them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from config import UserError
from data.copies import CopyFilter, HeldOut, HeldOutCorpus, Keys, choose_held_out, find_held_out
from data.corpus import Corpus
from data.opening import Opener
from data.ordered import capped_documents, validation_fingerprint
from data.records import Document, RecordFormat
from data.sources import BYTES_PER_TOKEN
from tokenizer import Tokenizer
from tokenizer.bpe import cut_text

VERSION = 4  # of the rules for reading and holding out. `migration.py` knows the earlier ones.
LEAST_COMPARED = 32_000_000  # characters of a capped validation set whose copies are looked for

Stored = Sequence[dict[str, Any]]  # what `Splits.state` gave


class Splits:
    """The corpora of a run. There are several training corpora only in a weighted mixture."""

    def __init__(self, record_format: RecordFormat, documents: Iterable[Any] | None, stored: Stored) -> None:
        """Open the data, or else `documents`, and match it to an earlier run's `stored` corpora."""
        self.format = record_format
        self.opener = Opener(record_format, stored[0].get("commits") if stored else None)
        self.validation = self.opener.open_validation()
        self.train: list[Any] = []
        self.known: list[dict[str, Any]] = []  # each training corpus's stored entry, or an empty one
        self.older: dict[str, tuple[Corpus, dict[str, Any]]] = {}  # by name: as an older release read and stored it
        self.held_out: dict[str, dict[str, HeldOut]] = {}  # by name
        self.samples: dict[Corpus, list[Document]] = {}  # each first shard's training documents
        self.lines: dict[str, str] = {}  # of the start-up summary
        self.cuts: dict[str, int] = {}  # `HeldOut.cut` by document hash, with earlier runs'
        for entry in (entry for entry in stored if entry.get("version") == VERSION):
            self.cuts |= entry["kept_out"] | entry["held_out"]
        wanted = self.opener.training_sources(documents)
        for entries, name, weight in wanted:
            whole: Any = self.opener.join(self.opener.open_training(entries, self.validation), name, weight)
            for corpus in whole.divided(len(wanted) == 1) if whole.holds_ids else [whole]:
                self.train.append(corpus)
                self.known.append(self._recognise(corpus, entries, stored))
        for corpus, entry in zip(self.train, self.known, strict=True):
            corpus.scale = entry.get("held_out_scale", 1.0 if entry else 1 / len(self.train))

    def _recognise(self, corpus: Corpus, entries: Any, stored: Stored) -> dict[str, Any]:
        same = [entry for entry in stored if entry["fingerprint"] == corpus.fingerprint]
        entry = next((entry for entry in same if entry not in self.known), same[0] if same else {})
        for older in [entry.get("older") or entry] if entry else stored:
            if older.get("version", 1) < VERSION and not corpus.holds_ids:
                from data.migration import reopen

                reopened = reopen(self.opener, entries, self.validation, older)
                if reopened:
                    self.older[corpus.name] = (reopened, older)
                    return entry or older
        return entry

    def hold_out(self) -> None:
        """Take validation data from the training corpora. Prefer what an earlier run held out."""
        for index, (corpus, entry) in enumerate(zip(self.train, self.known, strict=True)):
            name = corpus.name if len(self.train) > 1 else ""
            if corpus.holds_ids:
                self.train[index], validation = corpus.hold_out(name)
                self.validation.append(validation)
                continue
            keys = Keys(corpus)
            if corpus.name in self.older:
                from data.migration import recover_held_out

                found = recover_held_out(*self.older[corpus.name], keys)
            else:
                cuts = entry.get("held_out") or self.cuts
                found = find_held_out(corpus.sample[0].content, keys, cuts)
                if not found or len(found) < min(len(cuts) / 2, 20):  # then it is other data
                    found = choose_held_out(corpus, keys)
            self.held_out[corpus.name] = found
            if found:
                self.validation.append(HeldOutCorpus(corpus, name, found.values()))
            else:
                remedy = "To score other text, give data.validation in a branch."
                self.lines["unscored"] = f"{corpus.name}: an older release did not record what it held out. {remedy}"
        self.cuts |= {name: each.cut for found in self.held_out.values() for name, each in found.items()}

    def leave_out_copies(self) -> None:
        """Keep this and earlier runs' validation text out of every training corpus."""
        texts = [corpus for corpus in self.validation if not corpus.holds_ids]
        copies = 0.0
        for corpus, entry in zip(self.train, self.known, strict=True):
            if corpus.holds_ids:
                continue
            own = {source.identity for source in corpus.sources}
            scored = [each for each in texts if self.held_out or own - {source.identity for source in each.sources}]
            if scored != texts:
                self.lines["validation"] = "is the training data itself, so it shows only how well that is learned"
            compared = chain.from_iterable(map(_compared_documents, scored))
            copy_filter = CopyFilter(corpus, compared, self.cuts if scored == texts else {})
            corpus.usable = copy_filter.usable
            corpus.left_out = copy_filter.fingerprint
            sample, fraction = corpus.sample
            usable = [document for group in corpus.groups(sample.content) for document in corpus.usable(group)]
            kept, whole = (sum(map(self.format.length, each)) for each in (usable, sample.content))
            if copy_filter.copies and kept < whole / 2 and not entry:
                raise UserError(
                    f"Most of the text in {corpus.sources[0].name} copies the validation data. Give data.validation "
                    "other text, or for a test of overfitting name the very same file in both."
                )
            if not usable:
                raise corpus.empty_error()
            self.samples[corpus] = usable
            copies += copy_filter.copies / (fraction or 1)
        if copies:
            self.lines["copies"] = f"{self._about()}{round(copies):,} training documents copy validation text: left out"

    def _about(self) -> str:
        return "about " * any(corpus.sample[1] < 1 for corpus in self.samples)

    def state(self) -> list[dict[str, Any]]:
        """Return what it takes to recognise each training corpus, and to hold out the same again."""
        state = []
        for corpus in self.train:
            held_out = {name: each.cut for name, each in self.held_out.get(corpus.name, {}).items()}
            entry = {"fingerprint": corpus.fingerprint, "weight": corpus.weight, "commits": self.opener.commits}
            entry |= {"version": VERSION, "older": self.older[corpus.name][1] if corpus.name in self.older else None}
            kept_out = {name: cut for name, cut in self.cuts.items() if name not in held_out}
            state.append(entry | {"held_out_scale": corpus.scale, "held_out": held_out, "kept_out": kept_out})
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
                documents = chain.from_iterable(map(corpus.usable, corpus.groups(shard.content)))
                texts = [text for document in documents for text in self.format.texts(document)]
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
        first = min(sized, key=lambda corpus: corpus.size / corpus.weight)
        tokens = first.size / BYTES_PER_TOKEN
        if tokenizer and first in self.samples:
            documents = self.samples[first]
            probe = [each[:5000] if isinstance(each, str) else each for each in documents[:: len(documents) // 200 + 1]]
            size = self.format.length if isinstance(probe[0], str) else bool  # other documents count alike
            share = first.sample[1] * sum(map(size, probe)) / sum(map(size, documents))
            tokens = self.format.count_tokens(probe, tokenizer) / share
        return round(tokens * sum(corpus.weight for corpus in self.train) / first.weight)

    def summary(self, tokenizer: Tokenizer, seq_len: int) -> dict[str, str]:
        """Return the data's lines of the start-up summary, judging by the first shards."""
        counts = dict.fromkeys(("documents", "bad records skipped", "rows cut to fit the context"), 0.0)
        texts = []
        for corpus, documents in self.samples.items():
            sample, fraction = corpus.sample
            cut = self.format.count_cut(documents, tokenizer, seq_len)
            for name, count in zip(counts, (len(documents), sample.bad, cut), strict=True):
                counts[name] += count / (fraction or math.inf)
            texts += [text for document in documents[:200] for text in self.format.texts(document)]
        data = ", ".join(f"{round(count):,} {name}" for name, count in counts.items() if count)
        held_out = sum(map(len, self.held_out.values()))
        left_out = self.opener.left_out
        lines = {
            "data": data and self._about() + data + (f", {held_out:,} held out" if held_out else ""),
            "left out": ", ".join(left_out[:5]) + (f" and {len(left_out) - 5:,} more" if left_out[5:] else ""),
            "tokenizer": tokenizer.describe_faults(texts),
        }
        if any(entry and entry.get("version", 1) < VERSION for entry in self.known):
            lines["order"] = "new, from the same fraction of the epoch, since an older release began the run"
        return {name: line for name, line in (lines | self.lines).items() if line}


def open_splits(record_format: RecordFormat, documents: Iterable[Any] | None = None, stored: Stored = ()) -> Splits:
    """Open a run's data, and keep what it scores apart from what it trains on."""
    splits = Splits(record_format, documents, stored)
    for corpus in splits.validation:
        next(capped_documents(corpus))  # a wrong key or an empty file should fail now, and not hours from now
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
        room -= corpus.format.length(document)
        if room <= 0:
            return


def _thinned(texts: list[str], fraction: float, longest: int) -> Iterator[str]:
    """Yield this fraction of the texts, in evenly spaced pieces."""
    room = 0.0
    for piece in (piece for text in texts for piece in cut_text(text, longest)):
        size = len(piece.encode())
        room += fraction * size
        if size <= room:
            yield piece
            room -= size
