"""Which tokenizer a run uses."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from checkpoint import RunFolder, write_atomically
from checkpoint.run_folder import TOKENIZER_NOTE
from config import Config, TokenizerConfig, UserError, import_extra, read_json
from data import Splits
from tokenizer import Tokenizer, adopt_tokenizer, train_tokenizer
from tokenizer.bpe import read_backend


def names_a_tokenizer(settings: TokenizerConfig) -> bool:
    """Say whether `tokenizer.file` is one to read, and not the place to save a new one."""
    file = settings.file or ""
    return file.startswith("hf:") or Path(file).expanduser().is_file()


def is_same_tokenizer(settings: TokenizerConfig, tokenizer: Tokenizer, exactly: bool = False) -> bool:
    """Say whether `tokenizer.file` is unset or has this vocabulary. `exactly` also compares how text is split."""
    if not names_a_tokenizer(settings):
        return True
    named = json.loads(read_backend(_locate(settings)).to_str())
    own = json.loads(tokenizer.backend.to_str())
    compared = ("model", "normalizer", "pre_tokenizer") if exactly else ("model",)
    if any(named[key] != own[key] for key in compared):
        return False
    for token in named["added_tokens"]:
        if tokenizer.backend.id_to_token(token["id"]) != token["content"]:
            raise UserError(
                f"{settings.file} adds the token {token['content']!r}, which the model has no row for. Leave "
                "tokenizer.file out, or start from an export that was grown with resize_token_embeddings."
            )
    return True


def find_tokenizer(config: Config, splits: Splits, write: bool) -> Tokenizer:
    """Return the token files' tokenizer, or the user's file, or one that is trained on the data."""
    settings = config.tokenizer
    if splits.token_corpora():
        tokenizer = _tokenizer_of_token_files(splits.token_corpora(), settings)
        for corpus in splits.token_corpora():
            corpus.check_tokenizer(tokenizer)
        return tokenizer
    if not settings.file:
        return _tokenizer_of_run_folder(config, splits, write)
    path = _locate(settings)
    if not path.exists():
        if path.suffix.lower() != ".json":
            raise UserError(f"{path} does not exist. For the Hub, write hf:{path}. To train it, end the name in .json.")
        if not write:
            return _train(splits, settings)
        with FileLock(path.with_name(f".{path.name}.lock")):  # runs that start together must get the same one
            if not path.exists():
                write_atomically(path, _train(splits, settings).definition)
    return adopt_tokenizer(path, settings.special_tokens)


def _locate(settings: TokenizerConfig) -> Path:
    """Return the path of `tokenizer.file`, after downloading it if it is on the Hub."""
    file = str(settings.file)
    if not file.startswith("hf:"):
        return Path(file).expanduser()
    hub = import_extra("huggingface_hub", f"Downloading {file}")
    try:
        return Path(hub.hf_hub_download(file.removeprefix("hf:"), "tokenizer.json"))
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        raise UserError(f"The tokenizer.json of {file} could not be downloaded: {error}") from None


def _train(splits: Splits, settings: TokenizerConfig) -> Tokenizer:
    return train_tokenizer(splits.tokenizer_sample(settings.sample_bytes), settings)


def _tokenizer_of_run_folder(config: Config, splits: Splits, write: bool) -> Tokenizer:
    """Reuse the tokenizer that was trained here with the same data and settings, or train a new one."""
    path = RunFolder(config.run_dir).path / "tokenizer.json"
    note = path.with_name(TOKENIZER_NOTE)
    data = [corpus.fingerprint for corpus in splits.train]
    recipe = {"settings": config.tokenizer.model_dump(), "data": data, "validation": splits.validation_state()}
    if note.exists() and path.exists():
        tokenizer = adopt_tokenizer(path, {})
        if read_json(note) == recipe | {"tokenizer": tokenizer.fingerprint}:
            return tokenizer
    tokenizer = _train(splits, config.tokenizer)
    if write:
        write_atomically(path, tokenizer.definition)
        write_atomically(note, json.dumps(recipe | {"tokenizer": tokenizer.fingerprint}))
    return tokenizer


def _tokenizer_of_token_files(corpora: list[Any], settings: TokenizerConfig) -> Tokenizer:
    folders = [folder for corpus in corpora for folder, _ in corpus.listings]
    if folders:
        tokenizer = Tokenizer.load(folders[0])
        if not is_same_tokenizer(settings, tokenizer, exactly=True):
            raise UserError(f"The token files in {folders[0]} bring another tokenizer, so leave tokenizer.file out.")
        return tokenizer
    path = corpora[0].sources[0].path
    if path.with_name("meta.pkl").exists():  # nanoGPT's ids of characters would pass as those of any tokenizer
        raise UserError(
            f"The vocabulary of {path} is in meta.pkl, which is never loaded, since a pickle can run code. "
            "Train on input.txt, with tokenizer.vocab_size=267 for one token a byte."
        )
    if not names_a_tokenizer(settings):
        raise UserError(f"tokenizer.file has to name the tokenizer of {path}, such as hf:openai-community/gpt2.")
    return adopt_tokenizer(_locate(settings), settings.special_tokens, for_token_files=True)
