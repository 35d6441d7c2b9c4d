"""Which tokenizer a run uses."""

import json
from pathlib import Path

from filelock import FileLock

from checkpoint import RunFolder, write_atomically
from checkpoint.run_folder import TOKENIZER_NOTE
from config import Config, TokenizerConfig, UserError, read_json
from data import Splits
from tokenizer import Tokenizer, adopt_tokenizer, train_tokenizer
from tokenizer.bpe import read_backend
from tokenizer.learning import ABOUT_META_PKL, end_of_text_names, locate_tokenizer


def names_a_tokenizer(settings: TokenizerConfig) -> bool:
    """Say whether `tokenizer.file` is one to read, and not the place to save a new one."""
    file = settings.file or ""
    return file.startswith("hf:") or Path(file).expanduser().is_file()


def is_same_tokenizer(settings: TokenizerConfig, tokenizer: Tokenizer, exactly: bool = False) -> bool:
    """Say whether `tokenizer.file` can be this one. Unless `exactly`, it may lack special tokens or rename them."""
    if not names_a_tokenizer(settings):
        return True
    path = locate_tokenizer(str(settings.file))
    if exactly or read_json(path).get("model") != json.loads(tokenizer.definition)["model"]:
        return read_backend(path).to_str() == tokenizer.definition or _is_adopted_from(tokenizer, path, settings)
    for index, token in sorted(read_backend(path).get_added_tokens_decoder().items()):
        if tokenizer.backend.id_to_token(index) != token.content:
            raise UserError(
                f"{settings.file} adds the token {token.content!r}, which the model has no row for. Leave "
                "tokenizer.file out, or start from an export whose tables were grown with resize_token_embeddings."
            )
    return True


def find_tokenizer(config: Config, splits: Splits, write: bool) -> Tokenizer:
    """Return the token files' own tokenizer, or the user's file, or one that is trained on the data."""
    settings = config.tokenizer
    path = locate_tokenizer(settings.file) if settings.file else None
    if splits.token_corpora():
        tokenizer = _tokenizer_of_token_files(splits, path, settings)
        for corpus in splits.token_corpora():
            corpus.check_tokenizer(tokenizer)
        return tokenizer
    if path is None:
        return _tokenizer_of_run_folder(config, splits, write)
    if path.exists():
        return adopt_tokenizer(path, settings.special_tokens)
    if path.suffix.lower() != ".json":  # a Hub name without `hf:` would be taken for the place to save a new one
        raise UserError(
            f"tokenizer.file is {path}, and there is no such file. For a tokenizer on the Hub, write hf:{path}. "
            "To train a new one and save it there, end the name in .json."
        )
    if not write:
        return _train(splits, settings)
    # Runs that start together, as in a job array, must all get the one tokenizer that ends up in the file.
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return adopt_tokenizer(path, settings.special_tokens)
        tokenizer = _train(splits, settings)
        write_atomically(path, tokenizer.definition)
        return tokenizer


def _train(splits: Splits, settings: TokenizerConfig) -> Tokenizer:
    return train_tokenizer(splits.tokenizer_sample(settings.sample_bytes), settings)


def _tokenizer_of_run_folder(config: Config, splits: Splits, write: bool) -> Tokenizer:
    """Reuse the tokenizer that was trained here with the same data and settings, or train a new one."""
    settings = config.tokenizer
    folder = RunFolder(config.run_dir).path
    fingerprints = [corpus.fingerprint for corpus in splits.train]
    recipe = {"settings": settings.model_dump(), "data": fingerprints, "validation": splits.validation_state()}
    note = folder / TOKENIZER_NOTE
    path = folder / "tokenizer.json"
    if note.exists() and path.exists():
        learned = adopt_tokenizer(path, {})
        if read_json(note) == recipe | {"tokenizer": learned.fingerprint}:
            return learned
    tokenizer = _train(splits, settings)
    if write:
        write_atomically(path, tokenizer.definition)
        write_atomically(note, json.dumps(recipe | {"tokenizer": tokenizer.fingerprint}))
    return tokenizer


def _tokenizer_of_token_files(splits: Splits, path: Path | None, settings: TokenizerConfig) -> Tokenizer:
    corpora = splits.token_corpora()
    for folder, _ in (listing for corpus in corpora for listing in corpus.listings):
        own = Tokenizer.load(folder)
        if path and path.exists() and not _is_adopted_from(own, path, settings):
            raise UserError(
                f"The token files in {folder} were not written with the tokenizer in {settings.file}. "
                "They bring their own, so leave tokenizer.file out."
            )
        return own
    if corpora[0].sources[0].path.with_name("meta.pkl").exists():  # such ids would pass as those of any tokenizer
        raise UserError(f"{corpora[0].sources[0].name} lies beside a meta.pkl. {ABOUT_META_PKL}")
    if path is None or not path.exists():
        raise UserError(
            f"{corpora[0].sources[0].name} holds token ids, so tokenizer.file has to name the existing tokenizer that "
            "wrote them. For the GPT-2 files of nanoGPT and llm.c, that is hf:openai-community/gpt2."
        )
    return adopt_tokenizer(path, end_of_text_names(path) | settings.special_tokens)


def _is_adopted_from(tokenizer: Tokenizer, path: Path, settings: TokenizerConfig) -> bool:
    """Say whether a run made `tokenizer` from this file, be it for text or for token files."""
    renamed = settings.special_tokens
    if tokenizer.conventions.eos_token != "</s>" or tokenizer.conventions.bos_token != "<s>":
        renamed = end_of_text_names(path) | renamed
    return adopt_tokenizer(path, renamed).fingerprint == tokenizer.fingerprint
