"""Reads and writes the files of transformers' `AutoTokenizer`."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from config import UserError, read_json
from tokenizer import Tokenizer
from tokenizer.bpe import Conventions, mark_special, read_backend
from tokenizer.templates import PLAIN_TEMPLATE

# Other programs hide special tokens from their output, which would run a thought into its answer. So exports mark
# these four as ordinary added tokens. Our own tokenizer marks them as special again when it reads an export.
VISIBLE_MARKERS = ("<think>", "</think>", "<search_start>", "<search_end>")
END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>")  # which some tokenizers do not mark as special


def read_optional(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file, which is empty if there is no such file."""
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write an indented JSON file."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_tokenizer(folder: Path, config: dict[str, Any], generation: dict[str, Any]) -> Tokenizer:
    """Read a folder's tokenizer. `config` and `generation` are its two JSON files that also name tokens."""
    backend = read_backend(folder / "tokenizer.json")
    named = read_optional(folder / "special_tokens_map.json") | read_optional(folder / "tokenizer_config.json")

    def tokens_at(ids: int | list[int] | None) -> list[str]:
        return list(filter(None, map(backend.id_to_token, [ids] if isinstance(ids, int) else ids or [])))

    def special(role: str) -> str | None:
        # A stated null stands: Qwen3 has no BOS, although its config.json gives an id.
        token = named.get(f"{role}_token", next(iter(tokens_at(config.get(f"{role}_token_id"))), None))
        return token["content"] if isinstance(token, dict) else token

    eos = special("eos")
    if eos is None:
        raise UserError(f"{folder} names no eos_token, in tokenizer_config.json or in config.json.")
    bos = special("bos") or eos
    template = named.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    template = template or PLAIN_TEMPLATE
    stops = set(tokens_at(generation.get("eos_token_id", config.get("eos_token_id"))))
    stops |= {token for token in END_OF_TURN if token in template and backend.token_to_id(token) is not None}
    mark_special(backend, [bos, eos, *stops])
    has_bos = backend.encode("a").ids[:1] == [backend.token_to_id(bos)]
    conventions = Conventions(template, bos, eos, special("pad") or eos, has_bos, sorted(stops - {eos}))
    return Tokenizer(backend.to_str(), conventions)


def write_tokenizer(tokenizer: Tokenizer, context: int, folder: Path) -> None:
    """Write the tokenizer, its settings and its chat template."""
    names = tokenizer.conventions
    content = json.loads(tokenizer.definition) | dict.fromkeys(("padding", "truncation", "post_processor"))
    for token in content["added_tokens"]:
        token["special"] = token["special"] and token["content"] not in VISIBLE_MARKERS
    backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    if names.prompt_has_bos:
        bos = names.bos_token
        processor = tokenizers.processors.TemplateProcessing
        backend.post_processor = processor([bos, "$A"], [bos, "$A", bos, "$B"], [(bos, tokenizer.bos_id)])
    (folder / "tokenizer.json").write_text(backend.to_str(pretty=True), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(names.chat_template, encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": names.bos_token,
        "eos_token": names.eos_token,
        "pad_token": names.pad_token,
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings)
