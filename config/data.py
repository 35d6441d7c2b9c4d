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
    """Any `tokenizer.json`, or `hf:owner/name`. If there is no such file yet, the trained tokenizer is saved there."""
    vocab_size: Annotated[int, Field(ge=267, le=2**22)] = 30_000  # the trainer aborts if it cannot reserve them
    """The largest vocabulary to learn. It includes the 11 special tokens and the 256 bytes."""
    min_frequency: Count = 2
    """A pair of tokens must occur at least this often to be merged."""
    sample_bytes: Count = 100_000_000
    """The tokenizer is trained on at most this many bytes of text."""
    special_tokens: dict[str, str] = {}
    """The names that `file` has for our special tokens, such as `{"<s>": "[BOS]"}`."""


class SourceConfig(Section):
    """A data source with options. Wherever a source is expected, a plain string is short for `{"path": ...}`."""

    path: str | list[str] | None = None
    """One or more files, folders, globs or Hub data sets. A data set is `hf:owner/name` or its URL."""
    inline: str | list[str] | None = None
    """The documents themselves, in place of `path`."""
    weight: Positive | None = None
    """This source's relative amount of the training tokens. Give a weight to every training source, or to none."""
    name: str | None = None
    """The source's name in the metrics of a mixture. The default is the file's name."""
    text_key: str | None = None
    """Replaces `data.text_key` for this source."""
    text_unit: TextUnit | None = None
    """Replaces `data.text_unit` and `data.separator` for this source."""
    separator: Separator | None = None
    """Replaces `data.separator` and `data.text_unit` for this source."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    split: str | None = None
    """The split of a Hub data set. The default is `train`."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    max_documents: Count | None = None
    """Use only this many documents from the start of a Hub data set."""

    @model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        if (self.path is None) == (self.inline is None):
            raise ValueError("give either path or inline")
        if self.separator and self.text_unit:
            raise ValueError("separator and text_unit each say what a document is; keep one")
        return self


def _source_kind(value: Any) -> str:
    if isinstance(value, SourceConfig) or (isinstance(value, dict) and value.keys() & {"path", "inline"}):
        return "<source>"
    if isinstance(value, dict):
        return "<named>"
    return "<list>" if isinstance(value, list) else "<string>"


# Tagged unions report the one relevant error, where plain ones report an error for each member.
one_of = Discriminator(
    _source_kind,
    custom_error_type="source",
    custom_error_message="expected a path, an object with path or inline, or a list of these",
)
PathSource = Annotated[str, Tag("<string>")]
FullSource = Annotated[SourceConfig, Tag("<source>")]
SourceList = Annotated[list[Annotated[PathSource | FullSource, one_of]], Field(min_length=1), Tag("<list>")]
Sources = Annotated[PathSource | FullSource | SourceList, one_of]
NamedSources = Annotated[dict[str, Sources], Field(min_length=1), Tag("<named>")]


class OriginConfig(Section):
    """Where `data.train` and `data.validation` are downloaded from when they are missing."""

    source: Annotated[PathSource | FullSource, one_of]
    """The Hub data set, or any other source, to copy documents from."""
    train_documents: Count
    """The number of documents to write to `data.train`."""
    validation_documents: Natural = 0
    """The number of documents to write to `data.validation`. None of them goes into `data.train`."""
    file_names: list[str] | None = None
    """The only names to download under, in any folder. In a settings file, the default is those that it has."""


class DataConfig(Section):
    """Which data to train and validate on, and how to read it."""

    train: MayChange[Sources | None] = None
    """The training data: a source, or a list of sources."""
    validation: MayChange[Annotated[PathSource | FullSource | SourceList | NamedSources, one_of] | None] = None
    """A source, a list, or `{"name": source, ...}` for several sets. By default, 2% of `train` is held out."""
    validation_max_bytes: MayChange[Count | None] = None
    """Evaluate only this many bytes of text from the start of each validation set."""
    validation_max_tokens: MayChange[Count | None] = None
    """Evaluate only this many tokens from the start of each validation set."""
    origin: MayChange[OriginConfig | None] = None
    """Where to download `train` and `validation` from, if those files are missing."""
    format: Literal["text", "chat"] = "text"
    """Whether a record is a document or a conversation."""
    text_key: MayChange[str] = "text"
    """The field or column that holds the text."""
    text_unit: MayChange[TextUnit] = "file"
    """What one document is in a plain text file."""
    separator: MayChange[Separator | None] = None
    """The string between the documents of a plain text file, such as `</s>`. It takes the place of `text_unit`."""
    question_key: str | list[str] | None = None
    """The field that holds the prompt of a chat row or a task row, or a list of fields that are joined."""
    answer_key: str | None = None
    """The field that holds the answer of a chat row or a task row."""
    reasoning_key: str | None = None
    """A field that holds a chat answer's reasoning, besides the usual ones such as `reasoning` and `thinking`."""
    reasoning_separator: str | None = None
    """The part of a chat answer before this string is treated as reasoning. GSM8K uses `####`."""
    ignore_unused_text: bool = False
    """Train on chat rows although a field of running text is no part of them. Runs of earlier releases do."""
    document_mask: bool = False
    """Stop attention at document boundaries, and restart the positions there. It is always on for chat."""
    cache_dir: MayChange[str | None] = None
    """Where tokenized text is kept. Runs may share the folder, and it may be deleted. The default is `RUN/cache`."""
    cache_gb: MayChange[NonNegative] = 10
    """The most that the cache holds, in gigabytes. It also leaves three quarters of the free disk alone."""
    workers: MayChange[Annotated[int, Field(ge=0, le=64)]] = 2
    """The number of threads that tokenize ahead of training, at most 64. With 0, nothing runs in the background."""
    on_bad_record: MayChange[Literal["error", "skip"]] = "error"
    """Whether a record that cannot be read stops the run, or is counted and skipped."""
    max_bad_share: MayChange[Fraction] = 0.05
    """With `skip`, the run still stops once more than 10 records, and more than this fraction of all, are bad."""

    @property
    def isolates_documents(self) -> bool:
        """Whether the documents in a sequence are kept from attending to each other."""
        return self.document_mask or self.format == "chat"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.separator and self.text_unit != "file":
            raise ValueError("separator and text_unit each say what a document is; keep one")
        if isinstance(self.train, list):
            weighted = {isinstance(source, SourceConfig) and source.weight is not None for source in self.train}
            if len(weighted) > 1:
                raise ValueError("give a weight to every source in train, or to none")
        return self
