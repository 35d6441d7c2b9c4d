"""What `generate.py` does: continue prompts or chat as the text comes, or answer rows in batches."""

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from config import DataConfig, GenerationConfig, RuntimeConfig, UserError, notice, printable
from data import BadRecord, read_rows
from data.records import repair
from generation.chat import Chat
from generation.continuation import Prompt
from generation.conversations import CONTEXT_KEYS, TURN_LIST_KEYS, Row, header_columns, read_question
from generation.replies import chat_prompt, complete, generate, stream_text, text_prompt
from interop import open_model
from model import LanguageModel, choose_device
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder

ROWS_AT_ONCE = 1024  # their replies are written before the next ones are begun
HELP = "/reset forgets all but the system turn. /exit or Ctrl-D leaves. Ctrl-C cuts a reply short."


def run_in_terminal(arguments: Namespace) -> None:
    """Do what the arguments of `generate.py` ask."""
    prompts = arguments.prompt
    if any(repair(text) != text for text in (*prompts, arguments.system or "")):
        raise UserError("The prompt is not valid UTF-8. Check the terminal's encoding.")
    stored = open_model(arguments.model)
    flags = {key: vars(arguments)[key] for key in GenerationConfig.model_fields if vars(arguments)[key] is not None}
    try:
        settings = GenerationConfig(**stored.generation.model_dump() | flags)
        device = choose_device(RuntimeConfig(device=arguments.device).device)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}.") from None
    model = stored.build(device, arguments.allow_changed_model)
    tokenizer = stored.tokenizer

    if arguments.input or arguments.output or arguments.samples:
        _answer_rows(model, tokenizer, settings, arguments)
    elif arguments.chat and not prompts:
        _converse(Chat(model, tokenizer, settings, arguments.system))
    elif arguments.chat:
        for prompt in prompts:
            show(Chat(model, tokenizer, settings, arguments.system).stream(prompt))
    elif len(prompts) > 1:
        texts = generate(model, tokenizer, prompts, settings)
        show(["\n---\n".join(prompt + text for prompt, text in zip(prompts, texts, strict=True))])
    else:
        prompt = "".join(prompts)
        print(printable(prompt), end="")
        show(text for _, text in stream_text(model, tokenizer, [tokenizer.encode_prompt(prompt)], settings, heal=True))


def show(pieces: Iterable[str]) -> None:
    """Print text as it comes, and dim the thinking where there is a terminal."""
    can_dim = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    text = ""
    try:
        for piece in pieces:
            text += piece  # a model without think tokens spells the tags over several pieces
            shown = printable(piece)
            is_thought = text.rfind("<think>") > text.rfind("</think>") or text.endswith("</think>")
            print(f"\x1b[2m{shown}\x1b[0m" if can_dim and is_thought else shown, end="", flush=True)
    finally:
        print(flush=True)


def _converse(chat: Chat) -> None:
    notice("Type a message, or /help.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(errors="replace")
        command = line.strip().lower()
        if not line or command == "/exit":
            return
        if command == "/reset":
            chat.reset()
        elif re.fullmatch(r"/[a-z?]+", command):  # but a path such as /usr/bin is a message
            notice(HELP if command == "/help" else f"There is no command {command}. {HELP}")
        elif command:
            try:
                show(chat.stream(line.rstrip("\r\n")))
            except (KeyboardInterrupt, UserError) as error:  # neither ends the conversation
                notice(str(error))


def _answer_rows(model: LanguageModel, tokenizer: Tokenizer, settings: GenerationConfig, arguments: Namespace) -> None:
    data = DataConfig(question_key=arguments.question_key)
    rows = [("--prompt", prompt) for prompt in arguments.prompt]
    rows += read_rows(arguments.input, header_columns(data)) if arguments.input else []
    if not rows:
        raise UserError(f"{arguments.input} has no rows.")
    encoder = ChatEncoder(tokenizer)
    records = []
    prompts = []
    for location, record in rows:
        records.append({"prompt": record} if isinstance(record, str) else record)
        try:
            prompts.append(_encode(Row(records[-1], data), encoder, model.config.seq_len, arguments))
        except BadRecord as problem:
            raise UserError(f"{location}: {problem}.".replace("data.question_key", "--question-key")) from None
    with jsonl_writer(arguments.output) as write:
        for first in range(0, len(prompts), ROWS_AT_ONCE):
            indices = range(len(prompts))[first : first + ROWS_AT_ONCE]
            groups = complete(model, tokenizer, prompts, settings, arguments.samples or 1, "replies", indices)
            for index, group in enumerate(groups, first):
                for sample, reply in enumerate(group):
                    write({"index": index, "sample": sample, "row": records[index], **reply.to_json()})


def _encode(row: Row, encoder: ChatEncoder, seq_len: int, arguments: Namespace) -> Prompt:
    """A lone `prompt` is continued, unless a flag asks for a chat. Any other row is a conversation."""
    if arguments.system:
        row.setdefault("system", arguments.system)
    has_more = row.find(*TURN_LIST_KEYS, *CONTEXT_KEYS, "question", "instruction", "system", "history")
    is_chat = arguments.chat or has_more or set(row.question_keys) - {"prompt"}
    if is_chat or not isinstance((row.record | row | row.named).get("prompt"), str):
        return chat_prompt(encoder, read_question(row, needs_answer=False).turns, seq_len)
    row.refuse_unused_text(row.prompt("prompt"))
    return text_prompt(encoder.tokenizer, row.prompt("prompt"), seq_len)


@contextmanager
def jsonl_writer(path: str | None) -> Iterator[Callable[[Any], None]]:
    """Give a function that writes a row to a new file, or to standard output. A file that stays empty is removed."""
    file = Path(path).expanduser() if path else None
    if file and file.exists():
        raise UserError(f"{file} exists already. Remove it, or choose another --output.")
    stream = file.open("x") if file else sys.stdout
    try:
        yield lambda row: print(json.dumps(row, default=str), file=stream, flush=True)  # ASCII cannot drive a terminal
    finally:
        if file:
            stream.close()
            if not file.stat().st_size:
                file.unlink()
