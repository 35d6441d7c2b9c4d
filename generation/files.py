"""Rows in, and replies out as JSONL."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from config import GenerationConfig, UserError
from data import BadRecord, read_rows
from generation.continuation import Prompt
from generation.conversations import CONTEXT_KEYS, TURN_LIST_KEYS, FieldNames, Row, read_question
from generation.replies import complete, encode_conversation, encode_text
from model import LanguageModel
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder

ROWS_AT_ONCE = 1024  # their replies are written before the next ones are begun


def reply_to_rows(model: LanguageModel, tokenizer: Tokenizer, settings: GenerationConfig, arguments: Namespace) -> None:
    """Write a line for each reply to the prompts and rows that `generate.py` was given. All are checked first."""
    names = FieldNames(arguments.question_key)
    rows = [("--prompt", prompt) for prompt in arguments.prompt]
    rows += read_rows(arguments.input, names.columns()) if arguments.input else []
    if not rows:
        raise UserError(f"{arguments.input} has no rows.")
    records = [{"prompt": record} if isinstance(record, str) else record for _, record in rows]
    encoder = ChatEncoder(tokenizer)
    prompts = []
    for (location, _), record in zip(rows, records, strict=True):
        try:
            prompts.append(_encode(Row(record, names), encoder, model.config.seq_len, arguments))
        except BadRecord as problem:
            raise UserError(f"{location}: {problem}.".replace("data.question_key", "--question-key")) from None
    with jsonl_writer(arguments.output) as write:
        for first in range(0, len(prompts), ROWS_AT_ONCE):
            taken = prompts[first : first + ROWS_AT_ONCE]
            groups = complete(model, tokenizer, taken, settings, arguments.samples or 1, first, "replies")
            for index, group in enumerate(groups, first):
                for sample, each in enumerate(group):
                    write([{"index": index, "sample": sample, "row": records[index], **each.to_json()}])


def _encode(row: Row, encoder: ChatEncoder, seq_len: int, arguments: Namespace) -> Prompt:
    """A lone `prompt` is continued, unless a flag asks for a chat. Any other row is a conversation."""
    has_more = row.find(*TURN_LIST_KEYS, *CONTEXT_KEYS, "question", "instruction", "system", "history")
    is_chat = arguments.chat or arguments.system or has_more or set(row.names.question) - {"prompt"}
    if isinstance(row.record.get("prompt", row.take(row.find("prompt"))), str) and not is_chat:
        row.refuse_unused_text()
        return encode_text(encoder.tokenizer, row.text(named="prompt"), seq_len)
    record = row.record | {"system": arguments.system} if arguments.system and not row.find("system") else row.record
    return encode_conversation(encoder, read_question(record, row.names, needs_answer=False).turns, seq_len)


@contextmanager
def jsonl_writer(path: str | None) -> Iterator[Callable[[Iterable[Mapping[str, Any]]], None]]:
    """Give a function that writes rows to a new file, or to standard output. A file that stays empty is removed."""

    def write(rows: Iterable[Mapping[str, Any]]) -> None:
        for row in rows:  # in ASCII, so that no text can drive a terminal
            print(json.dumps(row, default=str), file=stream, flush=True)

    file = Path(path).expanduser() if path else None
    if file and file.exists():
        raise UserError(f"{file} exists already. Remove it, or choose another --output.")
    try:
        with file.open("x", encoding="utf-8") if file else nullcontext(sys.stdout) as stream:
            yield write
    finally:
        if file and file.is_file() and not file.stat().st_size:
            file.unlink()
