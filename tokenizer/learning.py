"""Making a tokenizer: learn one from text, or adopt a user's `tokenizer.json`."""

import sys
from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from config import TokenizerConfig, UserError, notice
from tokenizer.bpe import SPECIAL_TOKENS, Conventions, Tokenizer, cut_text, read_backend
from tokenizer.templates import NATIVE_TEMPLATE

# llama.cpp has these two patterns built in, and cannot be given another. Qwen3.5's keeps combining marks with their
# letters. Qwen2's, which stored tokenizers may have, cuts a word at each mark, such as a vowel sign of Hindi or Thai.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
LONGEST_WORD = 1024  # the time to merge a word grows with the square of its length
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")  # GPT-2's and Llama 3's
RENAMABLE = SPECIAL_TOKENS[:5]  # the chat template spells the others


def train_tokenizer(texts: Iterable[str], config: TokenizerConfig) -> Tokenizer:
    """Learn a byte-level BPE vocabulary from the texts."""
    backend = tokenizers.Tokenizer(models.BPE())
    split = pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size,
        min_frequency=config.min_frequency,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # or bytes that the sample lacks would be lost
        show_progress=sys.stderr.isatty(),
    )
    notice(f"Training a tokenizer of up to {config.vocab_size:,} entries.")
    pieces = (piece for text in texts for piece in cut_text(text, LONGEST_WORD))
    backend.train_from_iterator(pieces, trainer)
    return Tokenizer(backend.to_str(), Conventions(NATIVE_TEMPLATE))


def adopt_tokenizer(path: Path, renamed: dict[str, str], for_token_files: bool = False) -> Tokenizer:
    """Load any `tokenizer.json`, and append the special tokens that it lacks."""
    backend = read_backend(path)
    for token in END_OF_TEXT:  # in token files, it takes the place of a missing <s> or </s>
        if for_token_files and backend.token_to_id(token) is not None:
            renamed = {name: token for name in ("<s>", "</s>") if backend.token_to_id(name) is None} | renamed
    for name, theirs in renamed.items():
        if name not in RENAMABLE or backend.token_to_id(theirs) is None:
            raise UserError(f"tokenizer.special_tokens: {name} is none of {RENAMABLE}, or {theirs!r} is not in {path}.")
    names = [renamed.get(name, name) for name in SPECIAL_TOKENS]
    backend.add_special_tokens(names)
    return Tokenizer(backend.to_str(), Conventions(NATIVE_TEMPLATE, names[0], names[1], names[2]))
