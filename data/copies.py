"""Holding documents out, and keeping validation text out of training even where its copy is a little different.

Texts are compared by the hashes of short stretches, called shingles. An eighth of them are picked, by their content.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from config import UserError
from data.corpus import Corpus
from data.records import Document
from tokenizer.bpe import cut_text

HELD_OUT_FRACTION = 0.02
MOST_HELD_OUT = 640_000  # characters, for all the sources of a mixture together
LONGEST_HELD_OUT = 20_000  # characters from one document, which may be a whole book
SHINGLE_BYTES = 48  # a short sentence
MOST_REPEATS = 10  # a shingle that the training sample has more often is a template or a licence, and no copy
ENOUGH_SHINGLES = 64  # about 600 characters. Sharing this many always counts as a copy.
PASSAGE_LENGTH = 1000  # a long document loses only the passages around a copy


def normalise(text: str) -> bytes:
    """Return a text without its capitals and its white space."""
    return text.casefold().replace("\xa0", "").replace("\u3000", "").encode().translate(None, b" \t\n\r\v\f")


def short_hash(key: bytes) -> str:
    """Return the short hash by which a run stores a held-out document, so that it stores none of the user's text."""
    return hashlib.sha256(key).hexdigest()[:16]


def shingles(texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the texts' shingles, and the index of the text that each is from."""
    joined = b"".join(texts) + bytes(SHINGLE_BYTES)
    ends = np.cumsum([0, *map(len, texts)])
    beginnings = np.ndarray(ends[-1], "<u4", joined, strides=(1,))  # the four bytes at each offset
    starts = np.flatnonzero(beginnings * np.uint32(0x9E3779B1) < 2**29)
    owners = np.searchsorted(ends, starts, side="right") - 1
    is_inside = starts + SHINGLE_BYTES <= ends[owners + 1]
    starts = starts[is_inside]
    words = np.ndarray(len(joined) - 7, "<u8", joined, strides=(1,))
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, SHINGLE_BYTES, 8):
        hashes = (hashes ^ (hashes >> np.uint64(32)) ^ words[starts + offset]) * np.uint64(0x9E3779B97F4A7C15)
    return hashes, owners[is_inside]


class Keys:
    """Makes the keys that identify documents. A key that is too common in the corpus is `ordinary`."""

    def __init__(self, corpus: Corpus) -> None:
        self.format = corpus.format
        sample = corpus.sample[0].content
        self.ordinary: set[bytes] = set()
        if isinstance(sample[0], str):  # short lines that recur, such as the speakers of a play, unless all do
            lines = Counter(normalise(text) for text in sample if len(text) < SHINGLE_BYTES)
            repeated = {line: count for line, count in lines.items() if count >= 3}
            if sum(len(line) * count for line, count in repeated.items()) < sum(map(len, sample)) / 3:
                self.ordinary = set(repeated)
        else:  # a prompt that very many answers share, such as "Write a poem."
            distinct = {tuple(self.format.texts(document)): self.format.key(document) for document in sample}
            prompts = Counter(map(normalise, distinct.values()))
            self.ordinary = {key for key, count in prompts.items() if count > max(MOST_REPEATS, len(distinct) / 10)}

    def of(self, document: Document) -> bytes:
        """Return a document's key, which is empty for an ordinary line."""
        key = normalise(self.format.key(document))
        if key not in self.ordinary:
            return key
        return b"" if isinstance(document, str) else normalise("".join(self.format.texts(document)))


class HeldOut(NamedTuple):
    """A document that is scored from the character `cut` on, and trained on up to there."""

    document: Document
    cut: int


class HeldOutCorpus(Corpus):
    """The held-out documents of a training corpus, which are already read."""

    def __init__(self, corpus: Corpus, name: str, held_out: Iterable[HeldOut]) -> None:
        super().__init__(corpus.sources, corpus.format, name)
        self.content = [document[cut:] if cut else document for document, cut in held_out]

    def documents(self, counts: Counter[str] | None = None) -> Iterator[Document]:
        """Yield the documents."""
        return iter(self.content)


def choose_held_out(corpus: Corpus, keys: Keys) -> dict[str, HeldOut]:
    """Take the sample's documents with the lowest hashes. Only their keys count, so every format takes the same."""
    sample, fraction = corpus.sample
    documents: dict[str, Document] = {}
    lengths: Counter[str] = Counter()  # with all copies
    for document in sample.content:
        key = keys.of(document)
        if key:
            documents.setdefault(short_hash(key), document)
            lengths[short_hash(key)] += len(corpus.format.key(document))
    share = MOST_HELD_OUT * corpus.scale / sum(map(corpus.format.length, sample.content))
    budget = lengths.total() * min(share, HELD_OUT_FRACTION / max(fraction, 0.1))
    chosen = {}
    for name in sorted(documents):
        document = documents[name]
        taken = lengths[name]
        cut = 0
        if isinstance(document, str) and (taken > lengths.total() / 5 or len(document) > LONGEST_HELD_OUT):
            copies = taken / len(document)
            cut = max(0, len(document) - max(1, round(min(budget / copies, LONGEST_HELD_OUT))))
            taken = round((len(document) - cut) * copies)
        chosen[name] = HeldOut(document, cut)
        budget -= taken
        if budget < 1:
            break
    if len(chosen) == len(documents) and not any(cut for _, cut in chosen.values()):
        raise UserError("There is too little data to hold any out for validation. Add more, or set data.validation.")
    return chosen


def find_held_out(documents: Iterable[Document], keys: Keys, cuts: dict[str, int]) -> dict[str, HeldOut]:
    """Return those of the documents that `cuts` names, in the order of their names."""
    found: dict[str, HeldOut] = {}
    for document in documents:
        name = short_hash(keys.of(document))
        if name in cuts and name not in found:
            found[name] = HeldOut(document, cuts[name] if isinstance(document, str) else 0)
        if len(found) == len(cuts):
            break
    return {name: found[name] for name in sorted(found)}


class CopyFilter:
    """Takes out of a corpus's documents what is held out, and what copies the `scored` documents."""

    def __init__(self, corpus: Corpus, scored: Iterable[Document], cuts: dict[str, int]) -> None:
        """`cuts` says how many leading characters of each held-out document may be trained on, by its name."""
        self.keys = keys = Keys(corpus)
        self.cuts = cuts
        self.copies = 0  # the documents so far that had a copy in them
        self.names: set[str] = set()
        short: set[str] = set()
        found = [shingles([])]
        first = 0
        for group in corpus.groups(scored):
            texts = [keys.of(document) for document in group]
            self.names.update(short_hash(text) for text in texts if text)
            short.update(short_hash(text) for text in texts if len(text) < SHINGLE_BYTES)
            hashes, owners = shingles(texts)
            found.append((hashes, owners + first))
            first += len(group)
        self.hashes, places = np.unique(np.concatenate([hashes for hashes, _ in found]), return_index=True)
        self.owners = np.concatenate([owners for _, owners in found])[places]

        repeats = np.zeros(len(self.hashes), int)
        seen: set[str] = set()
        for group in corpus.groups(corpus.sample[0].content):
            fresh = {name: text for text in map(keys.of, group) if (name := short_hash(text)) not in seen}
            seen.update(fresh)
            np.add.at(repeats, self._find(list(fresh.values()))[0], 1)
        if keys.ordinary and len(short & self.names & seen) < len(self.names) * corpus.sample[1] / 50:
            self.names -= short  # where short lines recur, a few match by chance
        self.hashes = self.hashes[repeats <= MOST_REPEATS]
        self.owners = self.owners[repeats <= MOST_REPEATS]
        self.enough = np.clip(np.bincount(self.owners) / 2, 2, ENOUGH_SHINGLES)  # for each scored document
        self.fingerprint = short_hash(repr((sorted(self.names), sorted(cuts.items()))).encode())

    def _find(self, texts: list[bytes]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each shared shingle's place in `hashes` and the index of its text, and each text's shingle count."""
        hashes, owners = shingles(texts)
        order = np.argsort(hashes)  # for a search that stays in the processor's cache
        places = np.searchsorted(self.hashes, hashes[order])
        is_shared = self.hashes.take(places, mode="clip") == hashes[order] if len(self.hashes) else places < 0
        return places[is_shared], owners[order][is_shared], np.bincount(owners, minlength=len(texts))

    def usable(self, documents: list[Document]) -> list[Document]:
        """Drop held-out text and its copies."""
        rest = []
        texts = []
        for document in documents:
            text = self.keys.of(document)
            name = short_hash(text)
            cut = self.cuts.get(name)
            if cut and isinstance(document, str):
                rest.append(document[:cut])
                texts.append(normalise(document[:cut]))
            elif cut is None and name not in self.names:
                rest.append(document)
                texts.append(text)
            else:
                self.copies += cut is None
        places, owners, counts = self._find(texts)
        has_copy = np.bincount(owners, minlength=len(rest)) > counts / 2
        distinct = np.unique(np.stack((owners, places)), axis=1)
        pairs, shared = np.unique(np.stack((distinct[0], self.owners[distinct[1]])), axis=1, return_counts=True)
        has_copy[pairs[0, shared >= self.enough[pairs[1]]]] = True
        kept: list[Document] = []
        for document, is_touched in zip(rest, has_copy.tolist(), strict=True):
            kept += self._without_copies(document) if is_touched else [document]
        self.copies += int(has_copy.sum())
        return kept

    def _without_copies(self, document: Document) -> list[Document]:
        """Return the stretches of a long text that are a passage away from any shared shingle."""
        if not isinstance(document, str):
            return []
        passages = list(cut_text(document, PASSAGE_LENGTH))
        shared = set(self._find([normalise(passage) for passage in passages])[1].tolist())
        is_clean = [bool(shared) and shared.isdisjoint((n - 1, n, n + 1)) for n in range(len(passages))]
        runs = groupby(range(len(passages)), is_clean.__getitem__)
        return ["".join(passages[number] for number in run) for is_kept, run in runs if is_kept]
