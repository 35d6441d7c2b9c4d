"""Documents, which are texts or conversations, and the fields of the records that they come from."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from config import UserError
from data.readers import BadRecord
from tokenizer import Conversation

Document = str | Conversation

SURROGATE = re.compile("[\ud800-\udfff]")

TURN_LIST_KEYS = ("messages", "conversations", "conversation")
CHAT_KEYS = {*TURN_LIST_KEYS, "instruction", "question", "prompt"}


def document_length(document: Document) -> int:
    """In characters."""
    return len(document) if isinstance(document, str) else sum(map(len, document_texts(document)))


def document_texts(*documents: Document) -> list[str]:
    """The text of each document, or the texts of a conversation's turns."""
    texts = []
    for document in documents:
        if isinstance(document, str):
            texts.append(document)
        else:
            texts += [text for message in document for text in (message.reasoning, message.content) if text]
    return texts


def document_bytes(*documents: Document) -> int:
    """The size of the documents' text in UTF-8."""
    return sum(len(text.encode()) for text in document_texts(*documents))


def content_hash(document: Document) -> bytes:
    """A hash of a document's text."""
    return hashlib.sha256("\0".join(document_texts(document)).encode()).digest()


def document_text(record: Any, text_key: str) -> str:
    """The text in a record. Raises `BadRecord`."""
    if isinstance(record, str):
        return record
    if (name := find_key(require_object(record), text_key)) is None:
        is_chat = CHAT_KEYS.intersection(str(name).strip().casefold() for name in record)
        remedy = "For chat rows, set data.format to chat" if is_chat else "Name the right one in data.text_key"
        raise BadRecord(f"there is no field {text_key!r}, only {list(record)[:20]}. {remedy}")
    return require_text(record[name], name)


def repair(document: Document) -> Document:
    """Half an emoji, which no encoding can hold, becomes U+FFFD. A sound document is returned as it is."""
    try:
        for text in document_texts(document):
            text.encode()
        return document
    except UnicodeEncodeError:
        if isinstance(document, str):
            return SURROGATE.sub("\ufffd", document)
        return tuple(type(message)(*(SURROGATE.sub("\ufffd", text) for text in message)) for message in document)


@contextmanager
def refusing_bad_record(locate: Callable[[], str]) -> Iterator[None]:
    """For rows of which none may be skipped. A `BadRecord` becomes an error that says where it is."""
    try:
        yield
    except BadRecord as problem:
        raise UserError(f"{locate()}: {problem}.") from None


def require_object(record: Any) -> Mapping[str, Any]:
    """The record, if it has named fields. One that its reader has found bad is raised."""
    if isinstance(record, BadRecord):
        raise record
    if not isinstance(record, Mapping):
        raise BadRecord(f"expected an object with named fields, not {str(record)[:40]!r}")
    return record


def find_key(record: Mapping[str, Any], key: str) -> str | None:
    """The key itself, or the one key that differs from it only in case or surrounding spaces."""
    if key in record:
        return key
    matches = [name for name in record if name.strip().casefold() == key.casefold()]
    if len(matches) > 1:
        raise BadRecord(f"{' and '.join(map(repr, matches))} could each be {key!r}; name one exactly")
    return matches[0] if matches else None


def optional_field(record: Mapping[str, Any], *keys: str) -> Any:
    """The first of these fields that has a value."""
    values = (record[name] for key in keys if (name := find_key(record, key)))
    return next((value for value in values if value is not None and value != ""), None)


def text_field(record: Mapping[str, Any], key: str) -> str:
    """The string in a field that must exist."""
    name = find_key(record, key)
    if name is None:
        raise BadRecord(f"there is no field {key!r}, only {list(record)[:20]}")
    return require_text(record[name], name)


def as_list(value: Any) -> list[Any] | None:
    """The value if it is a list, which a table holds as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) else None


def require_text(value: Any, key: str) -> str:
    """The value of the field `key`, if it is a string."""
    if not isinstance(value, str):
        raise BadRecord(f"the field {key!r} must be a string, but is {json.dumps(value, default=str)[:40]}")
    return value
