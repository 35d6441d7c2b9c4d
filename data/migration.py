"""Runs that format 1, 2 or 3 began: recognising their data, their held-out documents and their place."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from config import UserError
from data.corpus import FINGERPRINT_BYTES, Corpus, permutation
from data.finding import METADATA_FILE, list_files
from data.held_out import HeldOut, Keys, short_hash
from data.opening import Opener
from data.readers import open_file, read_json_lines
from data.readers.file import File, ending_of
from data.readers.text import TextFile
from data.records import Document
from data.shards import ShardLoader
from data.sources import InMemory, PartRecords, ReadOptions, Source

SAMPLE_LENGTH = 32_000_000  # characters, of which those with the lowest hashes were held out
DATA = ".jsonl .ndjson .json .parquet .csv .tsv .txt .md"
CODE = (
    ".py .pyi .pyx .r .jl .m .rb .pl .php .lua .sh .bash .ps1 .sql .c .h .cc .cpp .cxx .hpp .cu .cuh .rs .go .zig "
    ".swift .f90 .asm .java .kt .scala .cs .fs .dart .hs .ml .ex .erl .clj .lisp .lean .js .jsx .mjs .ts .tsx .vue "
    ".css .scss .v .sv .vhd .sol"
)


class OlderOpener(Opener):
    """Opens files as older releases did: a folder gave only some `endings`, and <|endoftext|> was text."""

    endings = DATA
    text_class = TextFile

    def open_files(self, pattern: str, options: ReadOptions, is_training: bool) -> list[Source]:
        """Return the sources of a path, a folder or a glob."""
        named, inside = list_files(pattern, self.format.config.tokenizer.file)
        inside = [path for path in inside if ending_of(path) in self.endings.split()]
        sources = []
        for path in sorted({*named, *(path for path in inside if not METADATA_FILE.fullmatch(path.name))}):
            source = open_file(path, options)
            is_text = isinstance(source, TextFile) or ending_of(path) == ".txt"
            sources.append(self.text_class(path, options, knows_end_of_text=False) if is_text else source)
        return sources


class Format1Text(TextFile):
    """A text file in format 1, which cut no document, and had one part unless each line was a document."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parts = self.parts if self.options.text_unit == "line" else 1

    def digest(self, budget: int) -> bytes:
        """Return a hash of the file and of how it is divided."""
        return File.digest(self, budget) + self.options.text_unit.encode()

    def read(self, part: int) -> PartRecords:
        """Yield the documents of a part."""
        records = super().read(part)
        return records if self.is_divided else iter([(1, "".join(str(text) for _, text, _ in records), 1)])


def reopen(opener: Opener, entries: Any, validation: Sequence[Corpus], stored: dict[str, Any]) -> Corpus | None:
    """Return the corpus as the older release read it, or None if the `stored` entry is not about these sources."""
    older = OlderOpener(opener.format, opener.commits)
    older.text_class = TextFile if "version" in stored else Format1Text
    for endings in (DATA, f"{DATA} .arrow .feather", CODE):
        older.endings = endings
        try:
            corpus = Corpus(older.open_training(entries, validation if "version" in stored else ()), opener.format, "")
        except UserError:
            continue
        # Format 1 had no prefix, and took a Hub data set as one source.
        sources = {each.digest(0) if each.is_remote else each: each for each in corpus.sources}.values()
        digests = (each.digest(FINGERPRINT_BYTES // len(sources)) + each.options.text_key.encode() for each in sources)
        if stored["fingerprint"] in (corpus.fingerprint, hashlib.sha256(b"".join(digests)).hexdigest()):
            return corpus
    return None


def recover_held_out(corpus: Corpus, stored: dict[str, Any], keys: Keys) -> dict[str, HeldOut]:
    """Return the documents that are sure to have been held out, which may be none, by the hash of their `keys`."""
    cap = round(SAMPLE_LENGTH * stored.get("held_out_scale", 1))
    by_own_rule = corpus.format.held_out_before_format_4(corpus.documents())
    if by_own_rule is not None:
        found = [HeldOut(document, 0) for document in by_own_rule]
    elif "held_out" in stored:  # format 3 stored their hashes, so a larger sample than its own does no harm
        found = list(find_in_format_3(corpus, _sample(corpus, 8 * cap, False)[0], stored["held_out"] or {}).values())
    else:
        sample, is_exact = _sample(corpus, cap, is_format_1="version" not in stored)
        is_exact &= "version" in stored or not corpus.format.columns  # format 1 knew fewer fields of a chat
        found = list(_choose(corpus, sample, cap)) if is_exact else []
    return {short_hash(keys.of(each.document)): each for each in found if keys.of(each.document)}


def find_in_format_3(corpus: Corpus, documents: Iterable[Document], cuts: dict[str, int]) -> dict[str, HeldOut]:
    """Return those of a corpus's documents whose hashes format 3 stored in `cuts`, by hash."""
    hashed = ((_hash(corpus, document)[:16], document) for document in documents)
    found = {digest: document for digest, document in hashed if digest in cuts}
    return {digest: HeldOut(found[digest], cut) for digest, cut in cuts.items() if digest in found}


def find_place(loader: ShardLoader, seed: int, epochs: float) -> tuple[int, int, int]:
    """Return the `section`, the `shard` and the count `done` that lie at the same fraction of today's epoch."""
    corpus = loader.corpus
    position, fraction = divmod(epochs % 1 * corpus.sections, 1)
    if not corpus.has_size:
        return int(position), 0, 0
    section = int(permutation(corpus.sections, seed, int(epochs))[int(position)])
    shard = next(each for each in corpus.shards(section) if each.end > fraction)
    encoded = next(loader.shards(section, shard.number)).content
    of_shard = (fraction - shard.start) / (shard.end - shard.start)
    if corpus.format.keeps_whole:
        return int(position), shard.number, int(of_shard * len(encoded.lengths))
    targets = len(encoded.ids) - (len(encoded.lengths) if corpus.holds_ids else 1)
    return int(position), shard.number, int(of_shard * targets / loader.seq_len) * loader.seq_len


def _hash(corpus: Corpus, document: Document) -> str:
    return hashlib.sha256("\0".join(corpus.format.texts(document)).encode()).hexdigest()


def _sample(corpus: Corpus, cap: int, is_format_1: bool) -> tuple[list[Document], bool]:
    """Return the starts of parts in a fixed random order, and whether that is just what the older release took."""
    parts = [(source, part) for source in corpus.sources for part in range(source.parts)]
    sizes = np.array([getattr(source, "stored_size", source.size) / source.parts for source, _ in parts])
    seeks = [isinstance(source, InMemory) or _has_ranges(source) for source in corpus.sources]
    sample = []
    total = 0
    is_whole = True  # so surely that any rule took all of the corpus
    for index in np.random.RandomState(0).permutation(len(parts)):
        fraction = sizes[index] / sizes.sum()
        length = 0
        source, part = parts[index]
        for document in corpus.read(source, part, Counter()):
            sample.append(document)
            length += corpus.format.length(document)
            if length >= cap * max(fraction, 1 / 64):
                break
        is_whole &= bool(length < cap * fraction / (3 if any(seeks) else 1))
        total += length
        if total >= cap:
            break
    return sample, is_whole or all(seeks) or (is_format_1 and not any(each.is_remote for each in corpus.sources))


def _has_ranges(source: Source) -> bool:
    is_lines = isinstance(source, TextFile) or getattr(source, "reader", None) is read_json_lines
    return is_lines and getattr(source, "can_seek", False)


def _choose(corpus: Corpus, sample: list[Document], cap: int) -> Iterator[HeldOut]:
    """Apply the rule by which formats 1 and 2 held out."""
    copies = Counter(sample)
    total = sum(map(corpus.format.length, sample))
    budget = 0.02 * min(total, cap)
    room = 0.02 * cap
    largest_whole = min(total / 5, room)
    is_strict = cap < SAMPLE_LENGTH or any(type(source) is TextFile for source in corpus.sources)
    for number, document in enumerate(sorted(copies, key=lambda each: _hash(corpus, each))):
        length = corpus.format.length(document)
        if isinstance(document, str):
            if length * copies[document] > largest_whole:
                length = max(1, round(budget / copies[document]))
            if is_strict and length > min(room, 20_000):
                length = max(1, int(min(budget, 20_000)))
        elif is_strict and number and length > room:
            return
        yield HeldOut(document, max(0, corpus.format.length(document) - length))
        budget -= length * copies[document]
        room -= length
        if budget < 1:
            return
