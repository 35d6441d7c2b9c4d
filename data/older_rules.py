"""How format versions 1 and 2 read and shuffled their data. A run that they began goes on with its own batches.

These rules may not change: `tests/data/released/` holds what version 1 gave. Only `splits.py` applies them.
"""

import glob
import gzip
import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from config import DataConfig, SourceConfig, UserError, notice
from data.chat.corpus import ChatCorpus, prompt_excess
from data.chat.turns import ROLES, search_query, split_reasoning
from data.corpus import Corpus
from data.opening import Opener, Stored
from data.readers import BadRecord, ReadOptions, SequentialFile, Source
from data.readers.file import DataFile, ending_of
from data.readers.finding import expand_pattern
from data.readers.hub import HUB_ADDRESS, HubDataset
from data.readers.json_records import open_json
from data.readers.lines import MAX_RECORD_BYTES, LineFile, bounded_lines, check_encoding, too_long
from data.readers.parquet import ParquetFile, looks_like_parquet
from data.readers.source import Records
from data.readers.table import Table
from data.records import Document, find_key, optional_field, require_object, require_text, text_field
from data.text.corpus import TextCorpus
from data.text.sampling import sample_documents
from tokenizer import ChatEncoder, Conversation, Message

ENDINGS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".md")
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.|$)|dataset_infos?\.json", re.IGNORECASE)


def version_of(stored: Stored) -> int:
    """The newest rules by which any of these corpora is read."""
    return max((entry.get("version", 1) for entry in stored), default=Corpus.version)


def keep_version(corpus: Corpus, version: int) -> None:
    """Turn off what has been added to the rules since this version."""
    corpus.version = version = min(corpus.version, version)
    if isinstance(corpus, ChatCorpus):
        corpus.reserves_named_fields = version > 2
    for table in (source for source in corpus.sources if isinstance(source, Table)):
        table.keeps_one_column_whole, table.skips_padding = version > 2, version > 1


class Version2Opener(Opener):
    """A path inside a Hub data set counted only after a revision."""

    def open_hub(self, path: str, entry: SourceConfig, options: ReadOptions) -> list[Source]:
        """The whole data set, if that is what the run began on."""
        whole = _without_files(path)
        if whole != path and f"{whole.removeprefix('hf:')}@main" in self.commits:
            notice(f"This run began on all of {whole}, and goes on so. For {path} alone, add @main to the name.")
            path = whole
        return super().open_hub(path, entry, options)


def _without_files(path: str) -> str:
    address = HUB_ADDRESS.match(path)
    is_cut = address and address["files"] and not address["revision"] and "datasets/" in path[: address.start("name")]
    return f"hf:{address['name']}" if address and is_cut else path


# The rest of this file is version 1.


class _Text(TextCorpus):
    """Reads one part at a time, and samples from the starts of parts."""

    fingerprint_prefix = b""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        keep_version(self, 1)
        self.is_sequential[:] = False

    def sample(self, cap: int) -> tuple[list[Document], float]:
        return sample_documents(self, cap, spread=64 if self.has_size else 4)


class _Chat(_Text, ChatCorpus):
    """Knows fewer fields of a row, and cuts the markers of a prompt's turns along with their text."""

    def shorten_prompt(self, chat: ChatEncoder, messages: Conversation, encoded: np.ndarray, room: int) -> np.ndarray:
        return np.delete(encoded, slice(1, 1 + max(0, prompt_excess(encoded, room))), axis=1)

    def read_conversation(self, record: Mapping[str, Any]) -> Conversation:
        messages = _messages(record, self.config)
        if messages and messages[0].role != "system" and (system := _text(record, "system")):
            messages.insert(0, Message("system", system))
        if separator := self.config.reasoning_separator:
            messages = [split_reasoning(message, separator) for message in messages]
        while messages and not (
            messages[-1].role == "assistant" and (messages[-1].content + messages[-1].reasoning).strip()
        ):
            messages.pop()
        if not messages:
            raise BadRecord("the chat has no answer from the assistant")
        return tuple(messages)


class Version1Opener(Opener):
    """Opens the data that a stored run has read by these rules."""

    by_format = {"text": _Text, "chat": _Chat}

    def open_if_stored(self, sources: Any, name: str, weight: float) -> Corpus | None:
        """None for data that is new to the run, which gets today's rules."""
        stored = {entry["fingerprint"] for entry in self.stored if version_of([entry]) == 1}
        entries = sources if isinstance(sources, list) else []
        if not stored or any(entry.separator or self.config.separator for entry in entries):
            return None
        with suppress(UserError):  # data that these rules cannot read is new. A real fault shows again under today's.
            corpus = self.open(sources, name, weight)
            return corpus if corpus.fingerprint() in stored else None
        return None

    def open_hub(self, path: str, entry: SourceConfig, options: ReadOptions) -> list[Source]:
        """Always as a stream."""
        return [HubDataset(_without_files(path), entry)]

    def open_files(self, path: str, options: ReadOptions) -> list[Source]:
        """A folder gives all its files with a data ending, and a text file is cut into parts only by line."""
        files: set[Path] = set()
        for match in expand_pattern(path):
            if match.is_dir():
                inside = (match / name for name in glob.glob("**", root_dir=match, recursive=True))
                files.update(filter(_is_data, inside))
            else:
                files.add(match)
        return [_open_file(_File(file), replace(options, all_columns=False)) for file in sorted(files)]


def _is_data(path: Path) -> bool:
    return os.path.isfile(path) and ending_of(path) in ENDINGS and not ABOUT_THE_DATA.match(path.name)


def _open_file(file: DataFile, options: ReadOptions) -> Source:
    ending = ending_of(file.path)
    if looks_like_parquet(file):
        return ParquetFile(file, options)
    if ending in (".csv", ".tsv"):
        return Table(file, options)
    if ending in (".jsonl", ".ndjson", ".json") or (ending not in ENDINGS and file.head_text.startswith(("{", "["))):
        return open_json(file, options)
    return _TextLines(file, options) if options.text_unit == "line" else _TextBlocks(file, options)


class _File(DataFile):
    """Reads ahead as far as that version did, since a run's progress through an epoch is measured by it."""

    def decompress(self, raw: Any) -> Any:
        buffered = io.BufferedReader(raw)
        content = gzip.open(buffered) if buffered.peek(2).startswith(b"\x1f\x8b") else super().decompress(buffered)  # noqa: SIM115
        if content is not buffered:
            return content
        buffered.detach().seek(0)
        return raw


class _TextLines(LineFile):
    """Each line is a document."""

    def fingerprint(self, budget: int) -> bytes:
        return super().fingerprint(budget) + b"line"


class _TextBlocks(SequentialFile):
    """Each paragraph is a document, or else the whole file, which is read from its start."""

    def parse(self, stream: TextIO) -> Records:
        by_paragraph = self.options.text_unit == "paragraph"
        block: list[str] = []
        first, length, is_bad = 1, 0, False
        for number, line in enumerate(chain(bounded_lines(stream), [""]), 1):
            if line == "" or (by_paragraph and isinstance(line, str) and line.isspace()):
                if block and not is_bad:
                    yield first, "".join(block).rstrip("\n")
                block, first, length, is_bad = [], number + 1, 0, False
            elif not is_bad:
                checked = check_encoding(line) if isinstance(line, str) else line
                if isinstance(checked, str) and (length := length + len(checked)) <= MAX_RECORD_BYTES:
                    block.append(checked)
                    continue
                is_bad = True
                yield (number, checked) if isinstance(checked, BadRecord) else (first, too_long())

    def fingerprint(self, budget: int) -> bytes:
        return super().fingerprint(budget) + self.options.text_unit.encode()


def _messages(record: Mapping[str, Any], config: DataConfig) -> list[Message]:
    turns = optional_field(record, "messages", "conversations")
    if isinstance(turns, list) and not (config.question_key and find_key(record, config.question_key)):
        return [_message(require_object(turn)) for turn in turns]
    reasoning = _text(record, config.reasoning_key or "reasoning")
    if config.question_key and config.answer_key:
        question, answer = text_field(record, config.question_key), text_field(record, config.answer_key)
    elif key := next((key for key in ("instruction", "question", "prompt") if find_key(record, key)), None):
        question = "\n\n".join(filter(None, (text_field(record, key), _text(record, "context", "input"))))
        answer = _text(record, "response", "output", "answer", "completion")
    else:
        raise BadRecord(f"none of the fields {list(record)[:20]} is known to hold a conversation")
    return [Message("user", question), Message("assistant", answer, reasoning)]


def _message(turn: Mapping[str, Any]) -> Message:
    name = _text(turn, "role", "from")
    if (role := ROLES.get(name.strip().casefold())) is None:
        raise BadRecord(f"unknown role {name!r}")
    content = optional_field(turn, "content", "value") or ""
    if isinstance(content, list):
        content = "".join(text_field(require_object(part), "text") for part in content)
    content = require_text(content, "content")
    if role != "assistant":
        return Message(role, content)
    searches = "".join(f"<search_start>{search_query(call)}<search_end>" for call in turn.get("tool_calls") or [])
    return Message(role, content + searches, _text(turn, "reasoning_content", "reasoning"))


def _text(record: Mapping[str, Any], *keys: str) -> str:
    value = optional_field(record, *keys)
    return "" if value is None else require_text(value, keys[0])
