"""Recognising the data of a run that format 1, 2 or 3 began, and finding the documents that it never trained on."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from config import UserError
from data.copies import Keys, name_of
from data.corpus import FINGERPRINT_BYTES, Corpus
from data.finding import ABOUT_THE_DATA, list_files
from data.held_out import HeldOut
from data.opening import Opener
from data.readers import open_file
from data.readers.file import File, ending_of
from data.readers.text import TextFile
from data.records import Document
from data.sources import InMemory, PartRecords, ReadOptions, Source

SAMPLE_LENGTH = 32_000_000  # characters, of which those with the lowest hashes were held out
DATA_1 = ".jsonl .ndjson .json .parquet .csv .tsv .txt .md"
CODE = (
    ".py .pyi .pyx .r .jl .m .rb .pl .php .lua .sh .bash .ps1 .sql .c .h .cc .cpp .cxx .hpp .cu .cuh .rs .go .zig .swift "
    ".f90 .asm .java .kt .scala .cs .fs .dart .hs .ml .ex .erl .clj .lisp .lean .js .jsx .mjs .ts .tsx .vue .css .scss "
    ".v .sv .vhd .sol"
)


class OlderOpener(Opener):
    """A folder gave only the files with some `endings`, and <|endoftext|> was text."""

    endings = DATA_1
    version = 1

    def open_files(self, pattern: str, options: ReadOptions, is_training: bool) -> list[Source]:
        """Return the sources of a path, a folder or a glob."""
        named, inside = list_files(pattern, self.format.config.tokenizer.file)
        inside = [path for path in inside if ending_of(path) in self.endings.split()]
        files = sorted({*named, *(path for path in inside if not ABOUT_THE_DATA.fullmatch(path.name))})
        sources = [open_file(path, options) for path in files]
        kind = Version1Text if self.version == 1 else TextFile
        return [
            kind(path, options, False) if isinstance(source, TextFile) or ending_of(path) == ".txt" else source
            for path, source in zip(files, sources, strict=True)
        ]


class Version1Text(TextFile):
    """A file was read from its start unless its lines were documents, and no document was too long."""

    @property
    def parts(self) -> int:
        """The number of byte ranges."""
        return super().parts if self.options.text_unit == "line" else 1

    def digest(self, budget: int) -> bytes:
        """Return a hash of the file and of how it is divided."""
        return File.digest(self, budget) + self.options.text_unit.encode()

    def read(self, part: int) -> PartRecords:
        """Yield the documents of a part."""
        if self.is_divided:
            return super().read(part)
        return iter([(1, "".join(str(text) for _, text, _ in super().read(part)), 1)])


def reopen(opener: Opener, entries: Any, validation: Sequence[Corpus], stored: dict[str, Any]) -> Corpus | None:
    """Return the corpus as the older release read it, or None if the `stored` entry is not about these sources."""
    older = OlderOpener(opener.format, opener.commits)
    older.version = stored.get("version", 1)
    for older.endings in (DATA_1, f"{DATA_1} .arrow .feather", CODE):
        try:
            sources = older.open_training(entries, validation if older.version > 1 else ())
        except UserError:
            continue
        corpus = Corpus(sources, opener.format, "")
        hashed = list({source.digest(0) if source.is_remote else source: source for source in sources}.values())
        digests = (each.digest(FINGERPRINT_BYTES // len(hashed)) + each.options.text_key.encode() for each in hashed)
        if stored["fingerprint"] in (corpus.fingerprint, hashlib.sha256(b"".join(digests)).hexdigest()):
            return corpus
    return None


def recover_held_out(corpus: Corpus, stored: dict[str, Any], keys: Keys) -> dict[str, HeldOut]:
    """Return only documents that are sure to have been held out. That may be none."""
    cap = round(SAMPLE_LENGTH * stored.get("held_out_scale", 1))
    by_own_rule = corpus.format.held_out_before_format_4(corpus.documents())
    if by_own_rule is not None:
        found = [HeldOut(document, 0) for document in by_own_rule]
    elif stored.get("held_out"):  # format 3 stored their hashes
        cuts = stored["held_out"]
        hashed = ((_hash(corpus, each)[:16], each) for each in _sample(corpus, 10 * cap)[0])
        found = [HeldOut(each, cuts[name]) for name, each in sorted({n: d for n, d in hashed if n in cuts}.items())]
    else:
        sample, is_exact = _sample(corpus, cap, is_version_1="version" not in stored)
        is_exact &= "version" in stored or not corpus.format.columns  # format 1 knew fewer fields of a chat
        found = list(_choose(corpus, sample, cap)) if is_exact and "held_out" not in stored else []
    return {name_of(keys.of(each.document)): each for each in found if keys.of(each.document)}


def _hash(corpus: Corpus, document: Document) -> str:
    return hashlib.sha256("\0".join(corpus.format.texts(document)).encode()).hexdigest()


def _sample(corpus: Corpus, cap: int, is_version_1: bool = False) -> tuple[list[Document], bool]:
    """Return the starts of parts in a fixed random order, and whether that is just what the older release took."""
    parts = list(corpus.parts())
    seeks = [isinstance(source, InMemory) or _has_ranges(source) for source in corpus.sources]
    is_same_rule = all(seeks) or (is_version_1 and all(isinstance(source, File) for source in corpus.sources))
    sizes = np.array([getattr(part.source, "stored_size", part.source.size) / part.source.parts for part in parts])
    sample = []
    total = 0
    is_whole = True
    for index in np.random.RandomState(0).permutation(len(parts)):
        fraction = sizes[index] / sizes.sum()
        length = 0
        for document in corpus.read(parts[index], Counter()):
            sample.append(document)
            length += corpus.length(document)
            if length >= cap * max(fraction, 1 / 64):
                break
        is_whole &= length < cap * fraction / (3 if any(seeks) else 1)
        total += length
        if total >= cap:
            break
    return sample, is_same_rule or bool(is_whole)


def _has_ranges(source: Source) -> bool:
    return isinstance(source, File) and source.can_seek and (source.has_lines or isinstance(source, TextFile))


def _choose(corpus: Corpus, sample: list[Document], cap: int) -> Iterator[HeldOut]:
    """Apply the rule by which formats 1 and 2 held out."""
    copies = Counter(sample)
    total = sum(map(corpus.length, sample))
    budget = 0.02 * min(total, cap)
    room = 0.02 * cap
    largest_whole = min(total / 5, room)
    is_strict = cap < SAMPLE_LENGTH or any(type(source) is TextFile for source in corpus.sources)
    for number, document in enumerate(sorted(copies, key=lambda each: _hash(corpus, each))):
        length = corpus.length(document)
        if isinstance(document, str):
            if length * copies[document] > largest_whole:
                length = max(1, round(budget / copies[document]))
            if is_strict and length > min(room, 20_000):
                length = max(1, int(min(budget, 20_000)))
        elif is_strict and number and length > room:
            return
        yield HeldOut(document, max(0, corpus.length(document) - length))
        budget -= length * copies[document]
        room -= length
        if budget < 1:
            return
