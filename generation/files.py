"""Rows in, and replies out as JSONL."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from config import GenerationConfig, UserError
from data.readers import ReadOptions, Source, open_file
from data.readers.finding import find_files
from data.records import find_key, optional_field, refusing_bad_record, require_object
from generation.prompts import PROMPT_COLUMNS, Prompt, encode_conversation, encode_text, read_turns, with_system
from generation.replies import Reply, complete
from model import LanguageModel
from tokenizer import ChatEncoder, Tokenizer

ROWS_AT_ONCE = 1024  # their replies are written before the next ones are begun

Row = tuple[Any, Callable[[], str]]  # a record, and a function that says where it is


def read_rows(path: str) -> list[Row]:
    """The rows of a file, a folder or a glob. Each line of a plain text file is a prompt."""
    options = ReadOptions("line", PROMPT_COLUMNS, all_columns=True)
    rows = [row for file in find_files(path) for row in located_records(open_file(file, options))]
    if not rows:
        raise UserError(f"{path} has no rows.")
    return [({"prompt": record} if isinstance(record, str) else record, locate) for record, locate in rows]


def located_records(source: Source) -> Iterator[Row]:
    """A source's records. Their places are functions, since finding a line's number means reading up to it."""
    for part in range(source.parts):
        for number, record, _ in source.read(part):
            yield record, partial(source.locate, part, number)


def reply_to_rows(
    model: LanguageModel,
    tokenizer: Tokenizer,
    rows: list[Row],
    settings: GenerationConfig,
    samples: int,
    chat: bool,
    system: str | None,
) -> Iterator[dict[str, Any]]:
    """One object for each reply, in the order of the rows. All rows are checked before the first is answered."""
    encoder, prompts = ChatEncoder(tokenizer), []
    for record, locate in rows:
        with refusing_bad_record(locate):
            prompts.append(_encode_row(encoder, record, model.config.seq_len, chat, system))
    for first in range(0, len(rows), ROWS_AT_ONCE):
        taken = prompts[first : first + ROWS_AT_ONCE]
        for index, group in enumerate(complete(model, tokenizer, taken, settings, samples, first, "replies"), first):
            for sample, each in enumerate(group):
                yield {"index": index, "sample": sample, "row": rows[index][0], **describe_reply(each)}


def _encode_row(encoder: ChatEncoder, record: Any, seq_len: int, chat: bool, system: str | None) -> Prompt:
    """A row with only a `prompt` is continued, unless there is `chat` or `system`. Any other is a conversation."""
    name, others = find_key(require_object(record), "prompt"), set(PROMPT_COLUMNS) - {"prompt"}
    if name and isinstance(record[name], str) and not (chat or system or optional_field(record, *others)):
        return encode_text(encoder.tokenizer, record[name], seq_len)
    return encode_conversation(encoder, with_system(read_turns(record), system), seq_len)


def describe_reply(reply: Reply) -> dict[str, Any]:
    """A reply as JSON values."""
    values = dict(vars(reply))
    return {"reply": values.pop("text"), "log_prob": sum(reply.log_probs), **values}


@contextmanager
def jsonl_writer(path: str | None) -> Iterator[Callable[[Iterable[Mapping[str, Any]]], None]]:
    """A function that writes rows to a new file, or to standard output. A file that stays empty is removed."""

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
