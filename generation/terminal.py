"""What `generate.py` does: continue prompts or chat as the text comes, or answer rows in batches."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable

from pydantic import ValidationError

from config import GenerationConfig, RuntimeConfig, UserError, notice, printable
from generation.chat import Chat
from generation.files import reply_to_rows
from generation.replies import generate, stream_text
from interop import open_model
from model import choose_device

HELP = """\
/help   Show this list.
/reset  Forget the conversation, but keep the system turn.
/exit   Leave, as Ctrl-D does.
Ctrl-C cuts a reply short."""


def run_in_terminal(arguments: Namespace) -> None:
    """Do what the arguments of `generate.py` ask."""
    prompts = arguments.prompt
    if re.search("[\ud800-\udfff]", "".join([*prompts, arguments.system or ""])):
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
        reply_to_rows(model, tokenizer, settings, arguments)
    elif arguments.chat and not prompts:
        _converse(Chat(model, tokenizer, settings, arguments.system))
    elif arguments.chat:
        for prompt in prompts:
            show(Chat(model, tokenizer, settings, arguments.system).stream(prompt))
    elif len(prompts) > 1:
        texts = generate(model, tokenizer, prompts, settings)
        show(["\n---\n".join(prompt + text for prompt, text in zip(prompts, texts, strict=True))])
    else:
        prompt = prompts[0] if prompts else ""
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
        elif re.fullmatch(r"/[a-z?]+", command):  # a longer line, or a path such as /usr/bin, is a message
            notice(HELP if command == "/help" else f"There is no command {command}.\n{HELP}")
        elif command:
            try:
                show(chat.stream(line.rstrip("\r\n")))
            except (KeyboardInterrupt, UserError) as error:  # neither ends the conversation
                notice(str(error))
