"""From the sources in the settings to corpora."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from config import SourceConfig, UserError
from data.corpus import Corpus
from data.finding import TOKEN_MANIFEST, choose_files, find_files, list_files, without_other_splits
from data.readers import open_file
from data.records import BadRecord, RecordFormat
from data.sources import InMemory, ReadOptions, Source, standard_library

HUB_PREFIX = re.compile(r"hf:|https?://(www\.)?(huggingface|hf)\.co/datasets/")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Opener:
    """Opens the corpora of one run."""

    def __init__(self, record_format: RecordFormat, commits: dict[str, str] | None = None) -> None:
        """`commits` says where earlier starts of the run found each Hub data set. A new one is added to it."""
        self.format = record_format
        self.config = record_format.config.data
        self.commits = dict(commits or {})
        self.left_out: list[str] = []  # the files of the training data's folders that give nothing

    def training_sources(self, documents: Iterable[Any] | None) -> list[tuple[Any, str, float]]:
        """Return the sources, the name and the weight of each training corpus. Only a mixture has several."""
        if documents is not None:
            # These can be iterated, but give letters, keys or the names of columns.
            if isinstance(documents, str | bytes | Mapping | Path) or hasattr(documents, "columns"):
                raise UserError(f"documents must be a list of texts or records, but is a {type(documents).__name__}.")
            return [(InMemory(list(documents), ReadOptions(self.config.text_key), "documents"), "train", 1.0)]
        if self.config.train is None:
            raise UserError("data.train is missing. Name the training data, as in --set data.train=FILE.")
        entries = _as_list(self.config.train)
        if getattr(entries[0], "weight", None) is None:
            return [(entries, "train", 1.0)]
        corpora: list[tuple[Any, str, float]] = []
        for entry in entries:
            name = entry.name or Path(_as_list(entry.path or "inline")[0]).name.partition(".")[0]
            is_taken = any(name == taken for _, taken, _ in corpora)
            corpora.append((entry, f"{name}-{len(corpora) + 1}" if is_taken else name, entry.weight))
        return corpora

    def open_validation(self) -> list[Corpus]:
        """Return one corpus for each named set of `data.validation`."""
        named = self.config.validation if isinstance(self.config.validation, dict) else {"": self.config.validation}
        return [self.join(self.open(entries), name) for name, entries in named.items() if entries is not None]

    def open_training(self, entries: Any, validation: Sequence[Corpus]) -> list[Source]:
        """Return the sources without those of `validation`, unless that leaves none, as in a test of overfitting."""
        sources = self.open(entries, is_training=True)
        scored = {source.identity for corpus in validation for source in corpus.sources}
        return [source for source in sources if source.identity not in scored] or sources

    def join(self, sources: list[Source], name: str, weight: float = 1) -> Corpus:
        """Make one corpus of the sources."""
        names = {source.name.lower().endswith(".bin"): source.name for source in sources}
        if len(names) > 1:
            raise UserError(f"{names[True]} holds tokens, but {names[False]} text: give each source a weight.")
        if True in names:
            from data.token_files import TokenCorpus

            return TokenCorpus(sources, self.format, name, weight)
        return Corpus(sources, self.format, name, weight)

    def open(self, entries: Any, is_training: bool = False) -> list[Source]:
        """Return the sources of anything that `data.train` may be."""
        if isinstance(entries, Source):
            return [entries]
        sources: list[Source] = []
        for entry in _as_list(entries):
            entry = SourceConfig(path=entry) if isinstance(entry, str) else entry
            separator = entry.separator or (None if entry.text_unit else self.config.separator)
            text_key = entry.text_key or self.config.text_key
            options = ReadOptions(text_key, entry.text_unit or self.config.text_unit, separator, self.format.columns)
            if entry.inline is not None:
                sources.append(InMemory(_as_list(entry.inline), options))
            for path in _as_list(entry.path or []):
                if HUB_PREFIX.match(path):
                    from data.hub import open_hub

                    sources += open_hub(path, entry, options, self.commits)
                elif entry.subset or entry.split or entry.revision or entry.max_documents:
                    raise UserError(f"{path}: subset, split, revision and max_documents are only for Hub data sets.")
                elif "://" in path:
                    raise UserError(f"{path}: only Hub data sets are read from URLs. Download it, and name the file.")
                elif path == "stdlib:":
                    sources.append(InMemory(standard_library(), options, path))
                else:
                    sources += self.open_files(path, options, is_training)
        if not sources:
            raise UserError("A source names no file.")
        return sources

    def open_files(self, pattern: str, options: ReadOptions, is_training: bool) -> list[Source]:
        """Return the sources of a path, a folder or a glob, in an order that survives moving them."""
        folder = Path(pattern).expanduser()
        if (folder / TOKEN_MANIFEST).is_file():
            from data.token_files import listed_corpora

            return [open_file(folder / name, options) for each in listed_corpora(folder) for name in each["files"]]
        named, inside = list_files(pattern, self.format.config.tokenizer.file)
        files = sorted({*named, *choose_files(inside, any_text=not options.columns)})
        if is_training:
            files = without_other_splits(files, pattern) or files
            self.left_out += map(str, sorted({*named, *inside} - {file for file in files if file.stat().st_size}))
        if not files:
            raise UserError(f"{pattern} holds no data files, text or token files.")
        return [open_file(file, options) for file in files]


def read_rows(source: str | SourceConfig, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield the location and the record of each row, with all its fields. A line of a text file is a string."""
    entry = SourceConfig(path=source) if isinstance(source, str) else source
    options = ReadOptions(text_unit="line", columns=columns)
    if HUB_PREFIX.match(str(entry.path)):
        from data.hub import open_hub

        files: Iterable[Source] = open_hub(str(entry.path), entry, options, {})
    else:
        files = (open_file(path, options) for path in find_files(str(entry.path)))
    for file in files:
        for part in range(file.parts):
            for number, record, _ in file.read(part):
                if isinstance(record, BadRecord):
                    raise UserError(f"{file.locate(part, number)}: {record}.")
                yield file.locate(part, number), record
