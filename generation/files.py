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
from generation.conversations import CONTEXT_KEYS, TURN_LIST_KEYS, FieldNames, Row, read_question, with_system
from generation.replies import complete, encode_conversation, encode_text
from model import LanguageModel
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder

ROWS_AT_ONCE = 1024  # their replies are written before the next ones are begun
CHAT_KEYS = (*TURN_LIST_KEYS, *CONTEXT_KEYS, "question", "instruction", "system", "history")


def read_prompts(arguments: Namespace, tokenizer: Tokenizer, seq_len: int) -> list[tuple[Any, Prompt]]:
    """Return each record with its prompt. A text or a lone `prompt` is continued, unless a flag asks for a chat."""
    names = FieldNames(arguments.question_key)
    rows = [("--prompt", prompt) for prompt in arguments.prompt]
    if arguments.input:
        rows += read_rows(arguments.input, names.columns())
    if not rows:
        raise UserError(f"{arguments.input} has no rows.")
    encoder = ChatEncoder(tokenizer)
    encoded = []
    for location, record in rows:
        try:
            row = Row({"prompt": record} if isinstance(record, str) else record, names)
            is_chat = arguments.chat or arguments.system or row.find(*CHAT_KEYS)
            text = row.record.get("prompt", row.take(row.find("prompt")))
            if isinstance(text, str) and not is_chat and set(names.question) <= {"prompt"}:
                prompt = encode_text(tokenizer, row.text(named="prompt"), seq_len)
                row.refuse_unused_text()
            else:
                turns = read_question(row.record, names, needs_answer=False).turns
                prompt = encode_conversation(encoder, with_system(turns, arguments.system), seq_len)
        except BadRecord as problem:
            raise UserError(f"{location}: {problem}.".replace("data.question_key", "--question-key")) from None
        encoded.append((row.record, prompt))
    return encoded


def reply_to_rows(
    model: LanguageModel, tokenizer: Tokenizer, rows: list[tuple[Any, Prompt]], settings: GenerationConfig, samples: int
) -> Iterator[dict[str, Any]]:
    """Yield an object for each reply, in the order of the rows."""
    for first in range(0, len(rows), ROWS_AT_ONCE):
        prompts = [prompt for _, prompt in rows[first : first + ROWS_AT_ONCE]]
        for index, group in enumerate(complete(model, tokenizer, prompts, settings, samples, first, "replies"), first):
            for sample, each in enumerate(group):
                yield {"index": index, "sample": sample, "row": rows[index][0], **each.to_json()}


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
