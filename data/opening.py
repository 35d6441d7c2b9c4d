"""From the sources in the settings to corpora."""

import re
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix, sep
from pathlib import Path
from typing import Any

from config import DataConfig, SourceConfig, UserError, notice
from data.chat.conversations import chat_columns
from data.chat.corpus import ChatCorpus
from data.corpus import Corpus
from data.readers import FORMATS, ReadOptions, Source, open_file
from data.readers.finding import find_files
from data.readers.hub import is_hub_path, open_hub
from data.readers.memory import InMemory, standard_library
from data.readers.source import FileSource
from data.readers.tokens import TokenFile, listed_corpora
from data.text.corpus import TextCorpus
from data.tokens.corpus import TokenCorpus

OTHER_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)

Stored = Sequence[dict[str, Any]]  # what `Splits.state` gave
Wanted = list[tuple[Any, str, float]]  # the sources, name and weight of each training corpus

Corpus.by_format.update(text=TextCorpus, chat=ChatCorpus)


class Opener:
    """Opens the corpora of one run. Hub data sets are opened at the commits that the `stored` corpora name."""

    by_format = Corpus.by_format

    def __init__(self, config: DataConfig, stored: Stored = (), tokenizer_file: str | None = None) -> None:
        self.config, self.stored, self.tokenizer_file = config, stored, tokenizer_file
        self.commits = {name: commit for entry in stored for name, commit in entry.get("commits", {}).items()}
        self.reported: set[str] = set()

    def open_run(self, wanted: Wanted) -> tuple[list[Corpus], list[Corpus]]:
        """The training corpora, and those of `data.validation`."""
        validation = self.open_validation(self.config.validation)
        return [self.open_training(*each, validation) for each in wanted], validation

    def open_validation(self, sources: Any) -> list[Corpus]:
        """One corpus for each named set."""
        named = sources if isinstance(sources, dict) else {"": sources}
        return [self.open(entries, name) for name, entries in named.items() if entries is not None]

    def open_training(self, sources: Any, name: str, weight: float, validation: list[Corpus]) -> Corpus:
        """One corpus, without the files of the `validation` corpora."""
        opened = _without_validation_files(self._open_sources(sources), validation)
        _warn_about_other_splits(opened, sources)
        return self._join(opened, name, weight)

    def open(self, sources: Any, name: str, weight: float = 1.0) -> Corpus:
        """Open `sources` as one corpus."""
        return self._join(self._open_sources(sources), name, weight)

    def open_hub(self, path: str, entry: SourceConfig, options: ReadOptions) -> list[Source]:
        """The sources of a Hub data set."""
        return open_hub(path, entry, options, self.commits)

    def open_files(self, path: str, options: ReadOptions) -> list[Source]:
        """The sources of a path, a folder or a glob."""
        folder = Path(path).expanduser()
        listed = [folder / file for each in listed_corpora(folder) for file in each["files"]]
        return [open_file(file, options) for file in listed or find_files(path, self.tokenizer_file)]

    def _join(self, sources: list[Source], name: str, weight: float) -> Corpus:
        token_files = [source for source in sources if isinstance(source, TokenFile)]
        if token_files and len(token_files) < len(sources):
            other = next(source for source in sources if not isinstance(source, TokenFile))
            raise UserError(
                f"{token_files[0].name} holds token ids, and {other.name} holds text. "
                "To use both, give each source a weight, or for validation a name."
            )
        if token_files:
            return TokenCorpus(token_files, self.config, name, weight)
        corpus = self.by_format[self.config.format](sources, self.config, name, weight)
        corpus.reported = self.reported
        return corpus

    def _open_sources(self, sources: Any) -> list[Source]:
        if isinstance(sources, Source):
            return [sources]
        return [source for entry in _as_entries(sources) for source in self._open_entry(entry)]

    def _open_entry(self, entry: SourceConfig) -> list[Source]:
        config, is_chat = self.config, self.config.format == "chat"
        text_key = entry.text_key or config.text_key
        options = ReadOptions(
            text_unit=entry.text_unit or config.text_unit,
            columns=chat_columns(config) if is_chat else [text_key],
            separator=entry.separator or (None if entry.text_unit else config.separator),
            all_columns=is_chat,
        )
        sources: list[Source] = [] if entry.inline is None else [InMemory(_as_list(entry.inline))]
        for path in _as_list(entry.path or []):
            if is_hub_path(path):
                sources += self.open_hub(path, entry, options)
            elif entry.subset or entry.split or entry.revision or entry.max_documents:
                raise UserError(f"{path}: subset, split, revision and max_documents are only for Hub data sets.")
            elif path == "stdlib:":
                sources.append(standard_library())
            elif "://" in path:
                raise UserError(f"{path}: only Hub data sets are read from URLs. Download it, and name the file.")
            else:
                sources += self.open_files(path, options)
        for source in sources:
            source.text_key = text_key
        return sources


def open_corpus(sources: Any, config: DataConfig, name: str, weight: float = 1.0) -> Corpus:
    """Open `sources`, which is anything that `data.train` may be, as one corpus."""
    return Opener(config).open(sources, name, weight)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_entries(sources: Any) -> list[SourceConfig]:
    return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in _as_list(sources)]


def training_sources(config: DataConfig, documents: Iterable[Any] | None = None) -> Wanted:
    """The sources, name and weight of each training corpus. Only a weighted mixture has several."""
    if documents is not None:
        # These can be iterated, but give letters, keys or the names of columns.
        if isinstance(documents, str | bytes | Mapping | Path) or hasattr(documents, "columns"):
            raise UserError(
                f"documents must be a list of texts or records, but is a {type(documents).__name__}. Put one text in "
                'square brackets, give a column as table["text"], or name a file in data.train.'
            )
        source = InMemory(list(documents), "documents")
        source.text_key = config.text_key
        return [(source, "train", 1.0)]
    entries = _as_entries(config.train)
    if entries[0].weight is None:
        return [(entries, "train", 1.0)]
    corpora: Wanted = []
    for entry in entries:
        name = entry.name or Path(_as_list(entry.path or "inline")[0]).name.partition(".")[0]
        if any(name == taken for _, taken, _ in corpora):
            name = f"{name}-{len(corpora) + 1}"
        corpora.append(([entry], name, entry.weight or 1.0))
    return corpora


def _without_validation_files(sources: list[Source], validation: list[Corpus]) -> list[Source]:
    files = [source for corpus in validation for source in corpus.sources if isinstance(source, FileSource)]
    identities = {source.file.identity for source in files}
    shared = [source for source in sources if isinstance(source, FileSource) and source.file.identity in identities]
    if shared and len(shared) == len(sources):  # nothing would be left, so this is a deliberate test of overfitting
        notice(f"{shared[0].name} is in both data.train and data.validation, so the validation loss will be too low.")
        return sources
    if shared:
        notice(f"Left out of the training data, because data.validation names it: {_names(shared)}")
    left_out = set(shared)
    return [source for source in sources if source not in left_out]


def _warn_about_other_splits(sources: list[Source], named: Any) -> None:
    """A folder or a glob may bring test and validation files along. One that is named by itself is meant."""
    files = [source for source in sources if isinstance(source, FileSource)]
    files = [source for source in files if source.file.ending not in FORMATS["code"].endings]
    if len(files) < 2:
        return
    meant = {Path(path).expanduser() for entry in _as_entries(named) for path in _as_list(entry.path or [])}
    shared = commonprefix([source.name for source in files]).rfind(sep) + 1  # the folders that all have in common
    suspects = [source for source in files if OTHER_SPLIT.search(source.name[shared:])]
    suspects = [source for source in suspects if source.file.path not in meant]
    if suspects:
        notice(
            f"These files look like test or validation splits, but are trained on: {_names(suspects)}. "
            "Name only the training files in data.train. A file that data.validation names is always left out."
        )


def _names(sources: list[FileSource]) -> str:
    more = f" and {len(sources) - 5:,} more" if len(sources) > 5 else ""
    return ", ".join(source.name for source in sources[:5]) + more
