"""Keeping validation text out of training, even where its copy is a little different.

An exact copy has the same key. A near copy shares many shingles, which are the hashes of short stretches of a key.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from data.corpus import GROUP_LENGTH, Corpus
from data.held_out import Keys, normalise, short_hash
from data.records import Document
from tokenizer.bpe import cut_text, grouped

SHINGLE_BYTES = 48  # a short sentence
MOST_REPEATS = 10  # a shingle that the first shard has more often is from a template or a licence
ENOUGH_SHINGLES = 64  # about 600 characters. Sharing this many always makes a copy.
PASSAGE_LENGTH = 1000


def shingles(keys: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys' shingles, and the index of the key that each is from."""
    joined = b"".join(keys) + bytes(SHINGLE_BYTES)
    edges = np.cumsum([0, *map(len, keys)])
    # A shingle starts at an eighth of the offsets. The four bytes there decide, so a copy has the same starts.
    four_bytes = np.ndarray(edges[-1], "<u4", joined, strides=(1,))
    starts = np.flatnonzero(four_bytes * np.uint32(0x9E3779B1) < 2**29)
    owners = np.searchsorted(edges, starts, side="right") - 1
    is_inside = starts + SHINGLE_BYTES <= edges[owners + 1]
    starts = starts[is_inside]
    eight_bytes = np.ndarray(len(joined) - 7, "<u8", joined, strides=(1,))
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, SHINGLE_BYTES, 8):
        hashes = (hashes ^ (hashes >> np.uint64(32)) ^ eight_bytes[starts + offset]) * np.uint64(0x9E3779B97F4A7C15)
    return hashes, owners[is_inside]


class CopyFilter:
    """Takes out of a corpus's documents what is held out, and what copies the `scored` documents."""

    def __init__(self, corpus: Corpus, scored: Iterable[Document], cuts: dict[str, int]) -> None:
        """`cuts` says how many leading characters of each held-out document may be trained on, by its hash."""
        self.keys = Keys(corpus)
        self.cuts = cuts
        self.copies = 0  # the documents so far that had a copy in them

        self.exact: set[str] = set()  # the hashes of the scored keys
        short: set[bytes] = set()
        all_shingles = [np.zeros(0, np.uint64)]
        all_owners = [np.zeros(0, int)]
        first = 0
        for keys in grouped(filter(None, map(self.keys.of, scored)), GROUP_LENGTH, len):
            self.exact.update(map(short_hash, keys))
            short.update(key for key in keys if len(key) < SHINGLE_BYTES)
            hashes, owners = shingles(keys)
            all_shingles.append(hashes)
            all_owners.append(first + owners)
            first += len(keys)
        self.shingles, firsts = np.unique(np.concatenate(all_shingles), return_index=True)
        self.owners = np.concatenate(all_owners)[firsts]  # the scored document that each shingle is from

        # The first shard shows what is too ordinary to be a copy.
        sample = set(map(self.keys.of, corpus.sample.documents))
        if self.keys.common and len(short & sample) < len(self.exact) * corpus.sample.fraction / 50:
            self.exact -= set(map(short_hash, short))  # where short lines recur, a few match by chance
        repeats = np.zeros(len(self.shingles), int)
        for keys in grouped(sample, GROUP_LENGTH, len):
            np.add.at(repeats, self._search(*shingles(keys))[0], 1)
        self.shingles = self.shingles[repeats <= MOST_REPEATS]
        self.owners = self.owners[repeats <= MOST_REPEATS]
        self.enough = np.clip(np.bincount(self.owners) / 2, 2, ENOUGH_SHINGLES)  # shingles that make a copy
        self.fingerprint = short_hash(repr((sorted(self.exact), sorted(cuts.items()))).encode())

    def _search(self, hashes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in `self.shingles` of those `hashes` that it has, and their `owners`."""
        order = np.argsort(hashes)  # a sorted search stays in the processor's cache
        places = np.searchsorted(self.shingles, hashes[order])
        is_shared = np.searchsorted(self.shingles, hashes[order], side="right") > places
        return places[is_shared], owners[order][is_shared]

    def usable(self, documents: list[Document]) -> list[Document]:
        """Return the documents without held-out text and without copies."""
        rest = []
        keys = []
        for document in documents:
            key = self.keys.of(document)
            digest = short_hash(key)
            if digest not in self.cuts and digest in self.exact:
                self.copies += 1
            elif digest not in self.cuts:
                rest.append(document)
                keys.append(key)
            elif self.cuts[digest] and isinstance(document, str):
                rest.append(document[: self.cuts[digest]])
                keys.append(normalise(rest[-1]))
        near_copies = self._near_copies(keys)
        self.copies += len(near_copies)
        kept = []
        for index, document in enumerate(rest):
            if index not in near_copies:
                kept.append(document)
            elif isinstance(document, str):
                kept += self._clean_stretches(document)
        return kept

    def _near_copies(self, keys: list[bytes]) -> set[int]:
        """Return the indices of the keys that are mostly scored text, or hold enough of one scored document."""
        hashes, owners = shingles(keys)
        totals = np.bincount(owners)
        shared = defaultdict(list)
        for place, index in np.transpose(self._search(hashes, owners)).tolist():
            shared[index].append(place)
        found = set()
        for index, places in shared.items():
            by_scored = Counter(self.owners[list(set(places))].tolist())
            if len(places) > totals[index] / 2 or any(count >= self.enough[n] for n, count in by_scored.items()):
                found.add(index)
        return found

    def _clean_stretches(self, text: str) -> list[str]:
        """Return what is left of a text without the passages that share a shingle, and without their neighbours."""
        passages = list(cut_text(text, PASSAGE_LENGTH))
        _, shared = self._search(*shingles([normalise(passage) for passage in passages]))
        if not len(shared):  # the copy lies across the cuts
            return []
        dropped = {*(shared - 1), *shared, *(shared + 1)}
        runs = groupby(range(len(passages)), lambda index: index in dropped)
        return ["".join(passages[index] for index in run) for is_dropped, run in runs if not is_dropped]
