"""Every setting, with its type, default and meaning. docs/settings.md is generated from this file."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from config.messages import UserError

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal["constant", "step", "cosine", "wsd"]
TextUnit = Literal["file", "paragraph", "line"]
LoraTarget = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

RUN_LENGTH_KEYS = ("max_steps", "max_tokens", "num_epochs")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class ModelConfig(Section):
    """The decoder's shape."""

    seq_len: Count = 256
    """Context length, in tokens."""
    d_model: Count = 256
    """Width."""
    n_layers: Count = 4
    """Number of blocks."""
    q_head: Count = 4
    """Query heads."""
    kv_head: Count = 2
    """Key-value heads. Must divide `q_head`."""
    head_dim: Count | None = None
    """Width of one head. Unset: `d_model / q_head`."""
    d_ff: Count | None = None
    """Width of the feed-forward layer. Unset: `3 * d_model`."""
    dropout: BelowOne = 0.0
    """Dropout on the embeddings and on each block's two outputs."""
    qk_norm: bool = True
    """Normalise each head's queries and keys. On, the model is a Qwen3; off, a Llama."""
    tie_embeddings: bool = False
    """Use the embedding table as the output head."""
    rope_theta: Positive | None = None
    """Base of the rotary frequencies. Unset: `4 * seq_len`."""
    norm_eps: Positive = 1e-6
    """RMSNorm's epsilon."""

    @property
    def head_width(self) -> int:
        return self.head_dim or self.d_model // self.q_head

    @property
    def feed_forward_width(self) -> int:
        return self.d_ff or 3 * self.d_model

    @property
    def rotary_base(self) -> float:
        return self.rope_theta or 4.0 * self.seq_len

    def resolved(self) -> Self:
        """With every derived value written out."""
        derived = {"head_dim": self.head_width, "d_ff": self.feed_forward_width, "rope_theta": self.rotary_base}
        return self.model_copy(update=derived)

    def check_shape(self) -> None:
        """Not a validator, since `init_from` may still have to fill in keys that were left out."""
        if self.q_head % self.kv_head:
            raise UserError(f"model.q_head ({self.q_head}) must be a multiple of model.kv_head ({self.kv_head}).")
        if self.head_dim is None and self.d_model % self.q_head:
            raise UserError(f"model.d_model ({self.d_model}) must be a multiple of model.q_head ({self.q_head}).")
        if self.head_width % 2:
            raise UserError(
                f"Rotary embeddings need an even head width, not {self.head_width}. "
                "Change model.d_model, model.q_head or model.head_dim."
            )


class TokenizerConfig(Section):
    """The byte-level BPE tokenizer."""

    file: str | None = None
    """Any `tokenizer.json`. If it does not exist yet, the trained tokenizer is saved there."""
    vocab_size: Annotated[int, Field(ge=267)] = 30_000
    """Most entries to learn, the 11 special tokens and 256 bytes included."""
    min_frequency: Count = 2
    """A pair must occur this often to be merged."""
    sample_bytes: Count = 100_000_000
    """Most text to train the tokenizer on."""
    special_tokens: dict[str, str] = {}
    """What `file` calls our special tokens, such as `{"<s>": "[BOS]"}`."""


class SourceConfig(Section):
    """A source with options. Wherever one is taken, a plain string stands for `{"path": ...}`."""

    path: str | list[str] | None = None
    """Files, folders or globs, or `hf:owner/name`, or a Hub URL."""
    inline: str | list[str] | None = None
    """The documents themselves, in place of `path`."""
    weight: Positive | None = None
    """Share of the tokens in a mixture. Give it to every training source, or to none."""
    name: str | None = None
    """Name in the logs of a mixture. Unset: the file's name."""
    text_key: str | None = None
    """Replaces `data.text_key` for this source."""
    text_unit: TextUnit | None = None
    """Replaces `data.text_unit` for this source."""
    subset: str | None = None
    """Hub only: the data set's configuration."""
    split: str | None = None
    """Hub only. Unset: `train`."""
    revision: str | None = None
    """Hub only: a branch, tag or commit."""
    max_documents: Count | None = None
    """Hub only: use the first so many documents."""

    @model_validator(mode="after")
    def check_one_origin(self) -> Self:
        if (self.path is None) == (self.inline is None):
            raise ValueError("give either path or inline")
        return self


def source_kind(value: Any) -> str:
    if isinstance(value, SourceConfig) or (isinstance(value, dict) and value.keys() & {"path", "inline"}):
        return "<source>"
    return "<named>" if isinstance(value, dict) else "<list>" if isinstance(value, list) else "<string>"


# Tagged unions report the one relevant error, where plain ones report an error for each member.
one_of = Discriminator(
    source_kind,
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
    """A Hub data set, or any other source."""
    train_documents: Count
    """Documents to write to `data.train`."""
    validation_documents: Natural = 0
    """Documents to write to `data.validation`. None of them goes into `data.train`."""


class DataConfig(Section):
    """What to read, and how."""

    train: Sources
    """A source, or a list of them."""
    validation: Annotated[PathSource | FullSource | SourceList | NamedSources, one_of] | None = None
    """A source, a list, or `{"name": source, ...}` for several sets. Unset: a share of `train` is held out."""
    validation_max_bytes: Count | None = None
    """Score only this much text from the start of each validation set."""
    origin: OriginConfig | None = None
    """Where to download missing files from."""
    format: Literal["text", "chat"] = "text"
    """Whether a record is a document or a conversation."""
    text_key: str = "text"
    """The field or column that holds the text."""
    text_unit: TextUnit = "file"
    """What one document is in a plain text file."""
    question_key: str | None = None
    """Chat: the field that holds the user's turn, for rows in no known layout."""
    answer_key: str | None = None
    """Chat: the field that holds the assistant's turn."""
    reasoning_key: str | None = None
    """Chat: the field that holds the reasoning behind the answer. Unset: `reasoning`."""
    reasoning_separator: str | None = None
    """Chat: the part of an answer before this string is reasoning. GSM8K's is `####`."""
    document_mask: bool = False
    """Keep attention and positions inside each document. Always on for chat."""
    workers: Natural = 2
    """Threads that tokenize ahead of training. With 0, nothing runs in the background."""
    on_bad_record: Literal["error", "skip"] = "error"
    """Stop at a record that cannot be read, or count it and go on."""
    max_bad_share: Share = 0.05
    """With `skip`, stop once more than 10 records, and more than this share, are bad."""

    @property
    def isolates_documents(self) -> bool:
        return self.document_mask or self.format == "chat"

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        if (self.question_key is None) != (self.answer_key is None):
            raise ValueError("question_key and answer_key go together")
        if isinstance(self.train, list):
            weighted = {isinstance(source, SourceConfig) and source.weight is not None for source in self.train}
            if len(weighted) > 1:
                raise ValueError("give a weight to every source in train, or to none")
        return self


class TrainingConfig(Section):
    """The run's length, its starting point, and what happens along the way."""

    batch_size: Count = 16
    """Rows per optimizer step, over all ranks."""
    micro_batch_size: Count | None = None
    """Most rows in one pass. Unset: what fits on CUDA, and about 4,096 tokens elsewhere."""
    max_steps: Count | None = None
    """Length of the run in steps. Set one of the three lengths; with none, a run is one epoch."""
    max_tokens: Count | None = None
    """Length of the run in tokens, rounded up to whole steps."""
    num_epochs: Count | None = None
    """Length of the run in passes over the data."""
    label_smoothing: BelowOne = 0.0
    """Applies to the training loss only."""
    init_from: str | None = None
    """A model whose weights, shape and tokenizer start this run."""
    resume_from: str | None = None
    """A checkpoint to continue in this run folder, with its optimizer and place in the data."""
    skip_batches: Natural = 0
    """With `resume_from`: pass over this many batches first."""
    max_skipped_steps: Count = 10
    """Stop after this many non-finite gradients in a row."""
    log_every: Count = 10
    """Steps between log lines."""
    validate_every: Natural = 500
    """Steps between validations. With 0, only at the end."""
    checkpoint_every: Natural = 500
    """Steps between checkpoints. 0 turns these off."""
    checkpoint_minutes: Positive | None = None
    """Also save when the last checkpoint is this old."""
    checkpoint_percent: Annotated[float, Field(gt=0, le=100)] | None = None
    """Also save a milestone, which is never removed, at each multiple of this share of the run."""
    keep_last: Count = 3
    """Newest checkpoints to keep, besides the best, the milestones and the one before the decay."""
    export_milestones: list[Literal["transformers", "gguf"]] = []
    """Formats to write under `exports/` at each milestone and at the end."""
    tasks: list[str] = []
    """Tasks to score during the run, each as `NAME` or `NAME=FILE`."""
    tasks_every: Natural = 0
    """Steps between task scores. With 0, at each validation."""
    task_limit: Count | None = None
    """Most items to score from each task."""

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        lengths = [key for key in RUN_LENGTH_KEYS if getattr(self, key) is not None]
        if len(lengths) > 1:
            raise ValueError(f"{' and '.join(lengths)} each set the length of the run; keep one")
        if self.skip_batches and not self.resume_from:
            raise ValueError("skip_batches needs resume_from")
        return self


class OptimizerConfig(Section):
    """The optimizer and its schedules. Unset values follow [a rule](training.md#the-default-rates)."""

    name: Literal["muon", "adamw"] = "muon"
    """`muon` is Muon for the blocks' matrices and AdamW for the rest. LoRA adapters always use AdamW."""
    lr: Positive | None = None
    """Peak rate."""
    embedding_multiple: Positive | None = None
    """With `muon`: the embeddings' rate, as a multiple of `lr`."""
    head_multiple: Positive | None = None
    """With `muon`: the same for the head, and for a tied table."""
    norm_multiple: Positive | None = None
    """With `muon`: the same for the norms' weights."""
    momentum: BelowOne | None = None
    """Muon's momentum."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """AdamW's betas."""
    weight_decay: NonNegative | None = None
    """Peak decoupled decay: with `muon` of the blocks' matrices, and with `adamw` of all matrices."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm. `null` turns clipping off."""
    schedule: Schedule = "wsd"
    """The rate's course after warm-up. `wsd` is warmup-stable-decay."""
    weight_decay_schedule: Schedule = "constant"
    """The weight decay's course. It has no warm-up."""
    warmup_steps: Natural | None = None
    """Steps of linear warm-up."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.6
    """`wsd`: the last share of the run, over which the value falls linearly."""
    final_share: Share = 0.05
    """`wsd` and `cosine`: the last value, as a share of the peak."""
    drop_at: list[Share] = [0.8, 0.9]
    """`step`: the points of the run at which the value drops."""
    drop_factor: Share = 0.316
    """`step`: what each drop multiplies the value by."""


class LoraConfig(Section):
    """Train low-rank adapters only. Needs `training.init_from`; `"lora": {}` takes the defaults."""

    rank: Count = 8
    """Rank of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: Annotated[list[LoraTarget], Field(min_length=1)] = ["q_proj", "v_proj"]
    """The projections to adapt."""


class RuntimeConfig(Section):
    """Where and how the arithmetic runs."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` is CUDA, then MPS, then the CPU."""
    precision: Literal["fp16", "bf16", "fp32", "auto"] = "fp16"
    """On accelerators. `auto` is bf16 from Ampere on, and fp16 elsewhere."""
    cpu_precision: Literal["fp16", "bf16", "fp32"] = "fp32"
    """On the CPU."""
    compile: bool | Literal["auto"] = "auto"
    """`auto` compiles when a compiler exists and the run is long enough to repay it."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """How the ranks under `torchrun` share the model."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory, about a third more arithmetic."""
    detect_anomaly: bool = False
    """Turn on autograd's anomaly detection. Slow."""


class LoggingConfig(Section):
    """What is recorded besides the standard scalars."""

    tensorboard_dir: str | None = None
    """Unset: `tensorboard` in the run folder."""
    loss_log: bool = False
    """Also write `loss.tsv`: time, step, loss, validation loss."""
    layer_norms: bool = False
    """Log each parameter's gradient norm and update norm."""
    profile_steps: tuple[Count, Count] | None = None
    """First and last step of a profiler trace, written to `profile.json`."""
    sample_prompts: list[str] = [""]
    """Prompts to continue at each validation."""


class GenerationConfig(Section):
    """Defaults for sampling, in training and in `generate.py`."""

    temperature: NonNegative = 0.8
    """0 is greedy."""
    top_k: Count | None = None
    """Sample among this many likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    repetition_penalty: Positive = 1.0
    """Above 1, tokens already in the prompt or the output become less likely."""
    max_new_tokens: Count = 128
    """Most tokens to generate."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end the output, and are left out of it."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Unset: another sample each time."""


class Config(Section):
    """The top level."""

    run_dir: str = "runs/default"
    """The run folder. From a file or preset, the default is `runs/` and its name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 23
    """Seeds the weights, the order of the data and dropout."""
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig
    training: TrainingConfig = TrainingConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    runtime: RuntimeConfig = RuntimeConfig()
    logging: LoggingConfig = LoggingConfig()
    generation: GenerationConfig = GenerationConfig()

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        if not (self.training.init_from or self.training.resume_from):
            self.model.check_shape()
            if self.lora:
                raise ValueError("lora adapts a trained model; name one in training.init_from")
        return self
