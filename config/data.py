"""The settings of the `tokenizer` and `data` sections.

A resume recognises the data and the tokenizer by their content, so the settings that locate them may change.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from config.section import Count, Fraction, MayChange, Natural, NonNegative, Positive, Section

TextUnit = Literal["file", "paragraph", "line"]
Separator = Annotated[str, Field(min_length=1)]


class TokenizerConfig(Section):
    """The byte-level BPE tokenizer."""

    file: MayChange[str | None] = None
    """Any `tokenizer.json`, or `hf:owner/name`. If there is no such file, a new tokenizer is saved there."""
    vocab_size: Annotated[int, Field(ge=267, le=2**22)] = 30_000
    """The largest vocabulary to learn, with the 11 special tokens and the 256 bytes."""
    min_frequency: Count = 2
    """A pair must occur this often to be merged."""
    sample_bytes: Count = 100_000_000
    """The most text to train the tokenizer on."""
    special_tokens: dict[str, str] = {}
    """The names that `file` has for our special tokens, such as `{"<s>": "[BOS]"}`."""


class SourceConfig(Section):
    """A data source with options. A plain string is short for `{"path": ...}`."""

    path: str | list[str] | None = None
    """One or more files, folders, globs or Hub data sets (`hf:owner/name`, or a URL)."""
    inline: str | list[str] | None = None
    """The documents themselves, in place of `path`."""
    weight: Positive | None = None
    """The source's relative amount of the training tokens. Weight all sources, or none."""
    name: str | None = None
    """The source's name in metrics. The default is the file's."""
    text_key: str | None = None
    """This replaces `data.text_key`."""
    text_unit: TextUnit | None = None
    """This replaces `data.text_unit` and `data.separator`."""
    separator: Separator | None = None
    """This replaces `data.separator` and `data.text_unit`."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    split: str | None = None
    """The split of a Hub data set. The default is `train`."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    max_documents: Count | None = None
    """Use only this many of a Hub data set's first documents."""

    @model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        if (self.path is None) == (self.inline is None):
            raise ValueError("give either path or inline")
        if self.separator and self.text_unit:
            raise ValueError("separator and text_unit exclude each other: keep one")
        return self


def _source_kind(value: Any) -> str:
    if isinstance(value, SourceConfig) or (isinstance(value, dict) and value.keys() & {"path", "inline"}):
        return "<source>"
    if isinstance(value, dict):
        return "<named>"
    return "<list>" if isinstance(value, list) else "<string>"


# Tagged unions report the one relevant error, where plain ones report an error for each member.
one_of = Discriminator(_source_kind, custom_error_type="source", custom_error_message="expected a path or a source")
PathSource = Annotated[str, Tag("<string>")]
FullSource = Annotated[SourceConfig, Tag("<source>")]
SourceList = Annotated[list[Annotated[PathSource | FullSource, one_of]], Field(min_length=1), Tag("<list>")]
Sources = Annotated[PathSource | FullSource | SourceList, one_of]
NamedSources = Annotated[dict[str, Sources], Field(min_length=1), Tag("<named>")]


class OriginConfig(Section):
    """Where missing data is downloaded from."""

    source: Annotated[PathSource | FullSource, one_of]
    """The documents are copied from this source."""
    train_documents: Count
    """`data.train` gets this many documents."""
    validation_documents: Natural = 0
    """`data.validation` gets this many others."""
    file_names: list[str] | None = None
    """Only files of these names are downloaded. The default is those in the settings file."""


class DataConfig(Section):
    """Which data to train and validate on, and how to read it."""

    train: MayChange[Sources | None] = None
    """The training data: a source, or a list of sources."""
    validation: MayChange[Annotated[PathSource | FullSource | SourceList | NamedSources, one_of] | None] = None
    """A source, a list, or `{"name": source, ...}` for several sets. By default, 2% of `train` is held out."""
    validation_max_bytes: MayChange[Count | None] = None
    """Score only this many of each validation set's first bytes."""
    validation_max_tokens: MayChange[Count | None] = None
    """Score only this many of each validation set's first tokens."""
    origin: MayChange[OriginConfig | None] = None
    """Missing `train` and `validation` files are downloaded from here."""
    format: Literal["text", "chat"] = "text"
    """Whether a record is a document or a conversation."""
    text_key: MayChange[str] = "text"
    """The field or column that holds the text."""
    text_unit: MayChange[TextUnit] = "file"
    """What one document is in a plain text file."""
    separator: MayChange[Separator | None] = None
    """This string separates a plain text file's documents, in place of `text_unit`."""
    question_key: str | list[str] | None = None
    """The field, or the list of fields, that holds a chat or task row's prompt."""
    answer_key: str | None = None
    """The field that holds a chat or task row's answer."""
    reasoning_key: str | None = None
    """A further field, besides `reasoning` and the like, that holds an answer's reasoning."""
    reasoning_separator: str | None = None
    """An answer's part before this string is its reasoning. GSM8K uses `####`."""
    ignore_unused_text: bool = False
    """Train on chat rows although a field of running text is no part of them."""
    document_mask: bool = False
    """Stop attention and restart positions between documents. Chat always does."""
    cache_dir: MayChange[str | None] = None
    """The folder for tokenized text, which runs may share. The default is `RUN/cache`."""
    cache_gb: MayChange[NonNegative] = 10
    """The most that the cache holds. It also takes at most a quarter of the free disk."""
    workers: MayChange[Annotated[int, Field(ge=0, le=64)]] = 2
    """This many threads, from 0 to 64, tokenize ahead of training."""
    on_bad_record: MayChange[Literal["error", "skip"]] = "error"
    """Whether an unreadable record stops the run, or is counted and skipped."""
    max_bad_share: MayChange[Fraction] = 0.05
    """`skip` still stops once more than 10 records, and more than this fraction, are bad."""

    @property
    def isolates_documents(self) -> bool:
        """Whether the documents in a sequence are kept from attending to each other."""
        return self.document_mask or self.format == "chat"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.separator and self.text_unit != "file":
            raise ValueError("separator and text_unit exclude each other: keep one")
        if isinstance(self.train, list):
            weighted = {isinstance(source, SourceConfig) and source.weight is not None for source in self.train}
            if len(weighted) > 1:
                raise ValueError("give a weight to every source in train, or to none")
        return self
