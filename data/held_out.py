"""Which documents are held out, for a run that names no validation data. They are chosen and found by content."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from config import UserError
from data.copies import Keys, name_of
from data.corpus import Corpus
from data.records import Document

HELD_OUT_FRACTION = 0.02
MOST_HELD_OUT = 640_000  # characters, for all the sources of a mixture together
LONGEST_HELD_OUT = 20_000  # characters from one document, which may be a whole book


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
            documents.setdefault(name_of(key), document)
            lengths[name_of(key)] += len(corpus.format.key(document))
    share = MOST_HELD_OUT * corpus.scale / sum(map(corpus.length, sample.content))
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
        name = name_of(keys.of(document))
        if name in cuts and name not in found:
            found[name] = HeldOut(document, cuts[name] if isinstance(document, str) else 0)
        if len(found) == len(cuts):
            break
    return {name: found[name] for name in sorted(found)}
