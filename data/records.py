"""What a record means, and how it becomes tokens. By default it is a text, and an add-on may make it something else."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from config import Config
from model import IGNORED
from tokenizer import Tokenizer

Document = Any  # what `RecordFormat.read` makes of a record. It can be pickled.
SURROGATE = re.compile("[\ud800-\udfff]")


class BadRecord(Exception):
    """Why a record cannot be used. The corpus adds the file and the line, and then stops or skips it."""


def require_object(record: Any) -> Mapping[str, Any]:
    """Return the record, if it has named fields."""
    if not isinstance(record, Mapping):
        raise BadRecord(f"expected an object with named fields, not {reprlib.repr(record)}")
    return record


def require_text(value: Any, key: str) -> str:
    """Return the value of the field `key`, if it is a string."""
    if not isinstance(value, str):
        raise BadRecord(f"the field {key!r} must be a string, but is {reprlib.repr(value)}")
    return value


def find_key(record: Mapping[str, Any], key: str) -> str | None:
    """Return the key itself, or the one key that differs from it only in case or surrounding spaces."""
    if key in record:
        return key
    matches = [name for name in record if str(name).strip().casefold() == key.casefold()]
    if len(matches) > 1:
        raise BadRecord(f"the fields {matches} could each be {key!r}. Name one exactly")
    return matches[0] if matches else None


def repair(text: str) -> str:
    """Replace lone surrogates with U+FFFD. Valid text is returned as it is."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return SURROGATE.sub("\ufffd", text)
    return text


class Encoded(NamedTuple):
    """The tokens of several documents, one after another."""

    ids: np.ndarray  # (tokens,)
    lengths: np.ndarray  # (documents,)
    is_learned: np.ndarray  # (tokens,), whether each counts in the loss
    is_cut: np.ndarray  # (documents,), whether each has lost text, so as to fit a sequence

    def reordered(self, order: np.ndarray) -> "Encoded":
        """Return the documents in this order."""
        ends = np.cumsum(self.lengths)
        spans = [slice(0), *map(slice, (ends - self.lengths)[order].tolist(), ends[order].tolist())]
        ids = np.concatenate([self.ids[span] for span in spans])
        is_learned = np.concatenate([self.is_learned[span] for span in spans])
        return Encoded(ids, self.lengths[order], is_learned, self.is_cut[order])


class RecordFormat:
    """Reads records as texts, which run on from one sequence to the next."""

    keeps_whole = False  # whether each document has to fit into one sequence
    columns: Sequence[str] = ()  # the fields by which a table's header is recognised, if not by `data.text_key`
    date: str | None = None  # the day on which the run began

    def __init__(self, config: Config) -> None:
        self.config = config

    def read(self, record: Any, text_key: str, location: object) -> Document:
        """Return a record's document, or an empty one to pass over it. `str(location)` names its file and line."""
        if isinstance(record, str):
            return record
        name = find_key(require_object(record), text_key)
        if name is None:
            remedy = "Name the right one in data.text_key, or for chat rows set data.format to chat"
            raise BadRecord(f"there is no field {text_key!r}, only {list(record)[:20]}. {remedy}")
        return require_text(record[name], name)

    def texts(self, document: Document) -> list[str]:
        """Return all the text of a document."""
        return [document]

    def length(self, document: Document) -> int:
        """Count a document's characters."""
        return sum(map(len, self.texts(document)))

    def key(self, document: Document) -> str:
        """Return the text by which a document is held out, and by which its copies are recognised."""
        return document

    def to_record(self, document: Document) -> dict[str, Any]:
        """Return a record that is read as this document."""
        return {self.config.data.text_key: document}

    def encode(self, documents: Sequence[Document], tokenizer: Tokenizer, seq_len: int | None) -> Encoded:
        """Put each text between a start and an end token. Only a format that `keeps_whole` needs `seq_len`."""
        texts = tokenizer.encode_batch(documents)
        start = np.int32(tokenizer.bos_id).tobytes()
        end = np.int32(tokenizer.eos_id).tobytes()
        ids = np.frombuffer(start + (end + start).join(texts) + end, np.int32)
        lengths = np.array([len(text) + 2 for text in texts])
        return Encoded(ids, lengths, np.ones(len(ids), bool), np.zeros(len(texts), bool))

    def as_row(self, encoded: Encoded, tokenizer: Tokenizer) -> np.ndarray:
        """Lay the documents end to end, as one long row of the kind that `batch.py` describes."""
        row = np.zeros((3, len(encoded.ids) - 1), np.int32)
        row[0] = encoded.ids[:-1]
        row[1] = encoded.ids[1:]
        row[1, ~encoded.is_learned[1:]] = IGNORED
        starts = np.cumsum(encoded.lengths) - encoded.lengths
        row[2, starts] = 1
        if self.config.data.isolates_documents:  # nothing that it may see predicts a document's first token
            row[1, starts[1:] - 1] = IGNORED
        return row

    def count_tokens(self, documents: Sequence[Document], tokenizer: Tokenizer) -> int:
        """Count the tokens that these documents add to an epoch."""
        return len(self.encode(documents, tokenizer, None).ids)

    def count_cut(self, documents: Sequence[Document], tokenizer: Tokenizer, seq_len: int) -> int:
        """Count the documents that lose text so as to fit a sequence."""
        return 0

    def encoding_settings(self, tokenizer: Tokenizer, seq_len: int) -> object:
        """Return all else that decides the tokens, besides the data and the vocabulary, for the cache key."""
        return None

    def held_out_before_format_4(self, documents: Any) -> list[Document] | None:
        """Return what older releases held out of these documents, if they had a rule of their own for this format."""
        return None
