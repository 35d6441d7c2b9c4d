"""Making a tokenizer: learn one from text, or adopt a user's `tokenizer.json`."""

from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from tqdm import tqdm

from config import TokenizerConfig, UserError, import_extra, notice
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
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")  # what divides the documents in GPT-2's and Llama 3's token files
RENAMABLE = SPECIAL_TOKENS[:5]  # the chat template spells the others
ABOUT_META_PKL = (
    "nanoGPT's character-level files have their vocabulary in meta.pkl, which is never loaded, since a pickle can run "
    "code. Set data.train to the text itself, input.txt, with tokenizer.vocab_size=267 for one token a byte."
)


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
        show_progress=False,
    )
    notice(f"Training a tokenizer of up to {config.vocab_size:,} entries.")
    pieces = (piece for text in texts for piece in cut_text(text, LONGEST_WORD))
    backend.train_from_iterator(tqdm(pieces, "Tokenizer", unit=" passages", leave=False, disable=None), trainer)
    return Tokenizer(backend.to_str(), Conventions(NATIVE_TEMPLATE))


def adopt_tokenizer(path: Path, renamed: dict[str, str]) -> Tokenizer:
    """Load any `tokenizer.json`, and append the special tokens that it lacks."""
    backend = read_backend(path)
    for name, theirs in renamed.items():
        if name not in RENAMABLE:
            raise UserError(f"tokenizer.special_tokens can rename {', '.join(RENAMABLE)}, but not {name}.")
        if backend.token_to_id(theirs) is None:
            raise UserError(f"tokenizer.special_tokens names {theirs!r}, which is not in {path}.")
    names = [renamed.get(name, name) for name in SPECIAL_TOKENS]
    backend.add_special_tokens(names)
    return Tokenizer(backend.to_str(), Conventions(NATIVE_TEMPLATE, names[0], names[1], names[2]))


def end_of_text_names(path: Path) -> dict[str, str]:
    """Rename a missing `<s>` or `</s>` to the end-of-text token, which is what the token files have."""
    backend = read_backend(path)
    theirs = next((token for token in END_OF_TEXT if backend.token_to_id(token) is not None), None)
    return {name: theirs for name in SPECIAL_TOKENS[:2] if theirs and backend.token_to_id(name) is None}


def locate_tokenizer(file: str) -> Path:
    """Return the path of `tokenizer.file`. `hf:owner/name` is downloaded from the Hub, or found in its cache."""
    if file.endswith(".pkl"):
        raise UserError(f"tokenizer.file is {file}, but has to be a tokenizer.json. {ABOUT_META_PKL}")
    if not file.startswith("hf:"):
        return Path(file).expanduser()
    hub = import_extra("huggingface_hub", f"Downloading {file}")
    try:
        return Path(hub.hf_hub_download(file.removeprefix("hf:"), "tokenizer.json"))
    except Exception as error:  # the Hub's errors, and those of its HTTP client, share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The tokenizer.json of {file} could not be downloaded from the Hub: {reason}") from None
