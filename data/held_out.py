"""Holding out documents for validation, by a hash of their content."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from config import UserError
from data.corpus import Corpus
from data.records import Document

HELD_OUT_FRACTION = 0.02
MOST_HELD_OUT = 640_000  # characters, for all the sources of a mixture together
LONGEST_HELD_OUT = 20_000  # characters from one document, which may be a whole book
SHORT_LINE = 48  # characters


def normalise(text: str) -> bytes:
    """Return a text without its capitals and its white space."""
    return text.casefold().replace("\xa0", "").replace("\u3000", "").encode().translate(None, b" \t\n\r\v\f")


def short_hash(key: bytes) -> str:
    """Return the hash by which a run stores a document's key, so that it stores none of the user's text."""
    return hashlib.sha256(key).hexdigest()[:16]


class Keys:
    """Gives each document its key: the normalised text, or for a chat what the user asks."""

    def __init__(self, corpus: Corpus) -> None:
        self.format = corpus.format
        sample = corpus.sample.documents
        self.common: set[bytes] = set()  # keys that identify nothing
        if isinstance(sample[0], str):  # short lines that recur, such as the speakers of a play, unless most do
            lines = Counter(normalise(text) for text in sample if len(text) < SHORT_LINE)
            repeated = {line for line, count in lines.items() if count >= 3}
            if sum(len(line) * lines[line] for line in repeated) < sum(map(len, sample)) / 3:
                self.common = repeated
        else:  # a prompt that very many answers share, such as "Write a poem."
            chats = {tuple(self.format.texts(chat)): self.format.key(chat) for chat in sample}
            prompts = Counter(map(normalise, chats.values()))
            self.common = {key for key, count in prompts.items() if count > max(10, len(chats) / 10)}

    def of(self, document: Document) -> bytes:
        """Return a document's key. A common line has an empty one, and a common prompt is joined by its answer."""
        key = normalise(self.format.key(document))
        if key not in self.common:
            return key
        return b"" if isinstance(document, str) else normalise("".join(self.format.texts(document)))


class HeldOut(NamedTuple):
    """A document that is trained on up to the character `cut`, and scored from there."""

    document: Document
    cut: int


class HeldOutCorpus(Corpus):
    """The held-out documents of a training corpus, in memory."""

    def __init__(self, corpus: Corpus, name: str, held_out: dict[str, HeldOut]) -> None:
        super().__init__(corpus.sources, corpus.format, name)
        self.content = [document[cut:] if cut else document for document, cut in held_out.values()]

    def documents(self, counts: Counter[str] | None = None) -> Iterator[Document]:
        """Yield the documents."""
        return iter(self.content)


def choose_held_out(corpus: Corpus) -> dict[str, HeldOut]:
    """Return the documents of the first shard that have the lowest hashes, by hash."""
    keys = Keys(corpus)
    documents: dict[str, Document] = {}
    lengths: Counter[str] = Counter()  # of all the copies of a document together
    for document in corpus.sample.documents:
        key = keys.of(document)
        if key:
            digest = short_hash(key)
            documents.setdefault(digest, document)
            lengths[digest] += len(corpus.format.key(document))
    total = lengths.total()
    most = MOST_HELD_OUT * corpus.scale / corpus.length(corpus.sample.documents)
    room = total * min(most, HELD_OUT_FRACTION / max(corpus.sample.fraction, 0.1))
    chosen = {}
    for digest, document in sorted(documents.items()):
        taken = lengths[digest]
        cut = 0
        if isinstance(document, str) and (taken > total / 5 or len(document) > LONGEST_HELD_OUT):
            copies = taken / len(document)
            tail = max(1, round(min(room / copies, LONGEST_HELD_OUT, len(document))))
            cut = len(document) - tail
            taken = round(tail * copies)
        chosen[digest] = HeldOut(document, cut)
        room -= taken
        if room < 1:
            break
    if len(chosen) == len(documents) and not any(each.cut for each in chosen.values()):
        raise UserError("There is too little data to hold any out for validation. Add more, or set data.validation.")
    return chosen


def find_held_out(corpus: Corpus, documents: Iterable[Document], cuts: dict[str, int]) -> dict[str, HeldOut]:
    """Return those of a corpus's documents whose hashes are in `cuts`, by hash."""
    keys = Keys(corpus)
    found: dict[str, HeldOut] = {}
    for document in documents:
        digest = short_hash(keys.of(document))
        if digest in cuts:
            found.setdefault(digest, HeldOut(document, cuts[digest] if isinstance(document, str) else 0))
        if len(found) == len(cuts):
            break
    return dict(sorted(found.items()))
