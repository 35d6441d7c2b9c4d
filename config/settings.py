"""The settings of a run. docs/settings.md is generated from them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from config.data import DataConfig, TokenizerConfig
from config.model import ModelConfig
from config.section import BelowOne, Count, Fraction, MayChange, Natural, NonNegative, Positive, Section

RUN_LENGTH_KEYS = ("max_steps", "max_tokens", "num_epochs", "tokens_per_parameter", "max_minutes")
LoraTarget = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PrecisionName = Literal["fp16", "bf16", "fp32", "auto"]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Schedule = Literal["constant", "step", "cosine", "wsd"]


class StageConfig(Section):
    """One of `training.stages`. A key that it leaves out has the run's own value."""

    start: BelowOne
    """The stage starts at this fraction of the run's tokens."""
    seq_len: Count | None = None
    """The context, which divides `model.seq_len`."""
    batch_size: Count | None = None
    """The batch, still in sequences of `model.seq_len`."""
    weights: dict[str, NonNegative] | None = None
    """New weights for the mixture's sources, by name."""


class TrainingConfig(Section):
    """The run's length, loss and start, and what happens along the way."""

    batch_size: Count = 16
    """The sequences in one step, over all ranks. With `grpo`, it counts questions."""
    micro_batch_size: MayChange[Count | None] = None
    """The most sequences in one forward pass. The default is what fits on CUDA, and 4,096 tokens elsewhere."""
    max_steps: Count | None = None
    """The run's length in steps. Set at most one length. With none, a run is one epoch."""
    max_tokens: Count | None = None
    """The run's length in tokens, rounded up to whole steps."""
    num_epochs: Count | None = None
    """The run's length in epochs."""
    tokens_per_parameter: Positive | None = None
    """The run's length in tokens for each parameter that `model.size` counts."""
    max_minutes: Positive | None = None
    """The run's length in minutes, at the speed measured at its start."""
    stages: list[StageConfig] | None = None
    """Parts of the run have [another context, batch or mixture](training.md#stages). `[]` is none."""
    softmax_sample: Natural | None = None
    """The loss [samples](recipe.md#the-additions) this many vocabulary entries. 0 takes them all."""
    label_smoothing: BelowOne = 0.0
    """The training loss's label smoothing."""
    z_loss: NonNegative = 0.0
    """The weight of the squared log of the softmax's normaliser. PaLM used 1e-4."""
    input_noise: BelowOne = 0.0
    """This fraction of the input tokens is [replaced at random](recipe.md#repeated-data)."""
    average_share: Fraction = 0.0
    """The run ends on the mean of its weights over this last fraction."""
    init_from: str | None = None
    """The run starts from this model's weights, architecture and tokenizer."""
    resume_from: str | None = None
    """The run continues this checkpoint of another run."""
    skip_batches: Natural = 0
    """With `resume_from`, this many batches are passed over first."""
    allow_changed_model: MayChange[bool] = False
    """Load weights even if `model/` no longer computes what they were trained with."""
    max_skipped_steps: MayChange[Count] = 10
    """The run stops after this many non-finite gradients in a row."""
    log_every: MayChange[Count] = 10
    """The steps between log entries."""
    validate_every: MayChange[Natural] = 500
    """The steps between validations. If unset, a short run gets eight. 0 validates only the end."""
    checkpoint_every: MayChange[Natural] = 500
    """The steps between checkpoints. 0 turns these off."""
    checkpoint_minutes: MayChange[Positive | None] = 15.0
    """The most minutes between checkpoints. `null` is no limit."""
    checkpoint_percent: MayChange[Annotated[float, Field(gt=0, le=100)] | None] = None
    """A milestone checkpoint is kept at each multiple of this percentage of the run."""
    keep_last: MayChange[Count] = 3
    """This many of the newest checkpoints are kept."""
    export_milestones: MayChange[list[Literal["transformers", "gguf"]]] = []
    """These formats are written under `exports/` at each milestone and at the end."""
    tasks: MayChange[list[str]] = []
    """The tasks to score, each as `NAME`, `NAME=FILE`, `core` or `core=FOLDER`."""
    tasks_every: MayChange[Natural] = 0
    """The steps between task scores. 0 scores them at each validation."""
    task_limit: MayChange[Count | None] = None
    """The most items to score from each task."""

    @property
    def epochs(self) -> int | None:
        """The length of the run in epochs, unless it has another unit."""
        return self.num_epochs if any(getattr(self, key) for key in RUN_LENGTH_KEYS) else 1

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        lengths = [key for key in RUN_LENGTH_KEYS if getattr(self, key) is not None]
        if len(lengths) > 1:
            raise ValueError(f"{' and '.join(lengths)} each set the length of the run. Keep one.")
        if self.skip_batches and not self.resume_from:
            raise ValueError("skip_batches needs resume_from.")
        starts = [stage.start for stage in self.stages or []]
        if starts != sorted(set(starts)):
            raise ValueError(f"stages must start one after another, but they start at {starts}.")
        return self


class OptimizerConfig(Section):
    """The optimizer and its schedules. Unset values follow [a rule](recipe.md#the-default-learning-rates)."""

    name: str = "muon"
    """`muon` uses Muon for the blocks' matrices and AdamW for the rest. `adamw` is AdamW alone."""
    lr: Positive | None = None
    """The peak learning rate. Muon's is about ten times a typical one for AdamW."""
    embedding_multiple: Positive | None = None
    """Under `muon`, the embeddings learn at this multiple of `lr`."""
    head_multiple: Positive | None = None
    """Under `muon`, the head, or a tied table, learns at this multiple of `lr`."""
    norm_multiple: Positive | None = None
    """Under `muon`, vectors and scalars learn at this multiple of `lr`."""
    momentum: BelowOne | None = None
    """Muon's momentum."""
    muon_update: Literal["refined", "original"] | None = None
    """`refined`, the default, has [four changes](recipe.md#the-update) to the `original` Muon."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """AdamW's betas."""
    weight_decay: NonNegative | None = None
    """The peak weight decay of the blocks' matrices, or under `adamw` of all matrices."""
    table_decay_multiple: NonNegative = 0.0
    """Under `muon`, the embeddings and the head decay at this multiple of the blocks' rate."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. `null` turns clipping off."""
    schedule: Schedule = "wsd"
    """The learning rate's schedule after the warm-up. `wsd` is warmup-stable-decay."""
    weight_decay_schedule: Schedule = "constant"
    """The weight decay's schedule, which has no warm-up."""
    warmup_steps: Natural | None = None
    """The learning rate rises linearly for this many steps."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.6
    """`wsd` falls linearly over this last fraction of the run."""
    final_share: Fraction = 0.05
    """`wsd` and `cosine` end at this fraction of the peak."""
    drop_at: list[Fraction] = [0.8, 0.9]
    """`step` drops at these fractions of the run."""
    drop_factor: Fraction = 0.316
    """`step` multiplies by this factor at each drop."""


class LoraConfig(Section):
    """Low-rank adapters for `training.init_from`, trained with AdamW. `"lora": {}` takes the defaults."""

    rank: Count = 8
    """The rank of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: Annotated[list[LoraTarget], Field(min_length=1)] = ["q_proj", "v_proj"]
    """The projections that get an adapter."""


class GrpoConfig(Section):
    """[Learning from rewards](chat.md), for `training.init_from`. `"grpo": {}` takes the defaults."""

    reward: str = "exact_match"
    """`exact_match`, `last_number`, or another of `REWARDS` in `finetuning/grpo/rewards.py`."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of replies to each question."""
    temperature: Positive = 1.0
    """Replies are sampled at this temperature."""


class RuntimeConfig(Section):
    """Where and how the arithmetic runs."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """The device is `cuda`, `cuda:N`, `mps` or `cpu`. `auto` tries them in that order."""
    precision: PrecisionName = "auto"
    """The precision on a GPU. `auto` is bf16 from Ampere on, and otherwise fp16."""
    cpu_precision: PrecisionName = "auto"
    """The precision on the CPU. `auto` is bf16 where [that is faster](install.md#the-cpu), or fp32."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to use `torch.compile`. `auto` does so for a long run."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """How the ranks under `torchrun` share the model."""
    rank_timeout_seconds: Positive = 300.0
    """Ranks wait this long for one that does not answer, and then fail."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory for a third more arithmetic."""
    detect_anomaly: bool = False
    """Turn on autograd's anomaly detection, which is slow."""


class LoggingConfig(Section):
    """What is recorded besides the standard metrics."""

    tensorboard_dir: str | None = None
    """TensorBoard's files go here. The default is `RUN/tensorboard`."""
    wandb: str | None = None
    """The run is also sent to this Weights & Biases `project` or `entity/project`."""
    wandb_samples: bool = False
    """Also send it the samples, which can hold text from the data."""
    loss_log: bool = False
    """Also write the time, the step and both losses to `loss.tsv`."""
    layer_norms: bool = False
    """Log each parameter's gradient norm and update norm."""
    profile_steps: tuple[Count, Count] | None = None
    """`profile.json` gets a trace from the first of these steps to the second."""
    sample_prompts: list[str] = [""]
    """The model continues these at each validation. A chat run's default is its validation data."""


class GenerationConfig(Section):
    """The defaults for sampling, during training and in `generate.py`."""

    temperature: NonNegative = 0.8
    """The sampling temperature. 0 is greedy decoding."""
    top_k: Count | None = None
    """Sample only among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only among the likeliest tokens that hold this much probability."""
    repetition_penalty: Positive = 1.0
    """Above 1, tokens that have already occurred become less likely."""
    max_new_tokens: Count = 128
    """The most tokens to generate."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """These strings end the output, and are left out of it."""
    seed: Seed | None = None
    """The seed for sampling. If unset, each call gives another sample."""
    batch_size: Count | None = None
    """The most replies to generate at once. The default is what fits, up to 512."""


class Config(Section):
    """The settings at the top level, beside the sections."""

    run_dir: MayChange[str] = "runs/default"
    """The run folder. For a settings file or a preset, the default is `runs/NAME`."""
    seed: Seed = 23
    """The seed for the initial weights, the order of the data and dropout."""
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig
    training: TrainingConfig = TrainingConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    grpo: GrpoConfig | None = None
    runtime: MayChange[RuntimeConfig] = RuntimeConfig()
    logging: MayChange[LoggingConfig] = LoggingConfig()
    generation: MayChange[GenerationConfig] = GenerationConfig()

    @property
    def batch_sequences(self) -> int:
        """The number of sequences in one optimizer step. With `grpo`, each reply is one."""
        return self.training.batch_size * (self.grpo.group_size if self.grpo else 1)

    @property
    def batch_tokens(self) -> int:
        """The number of tokens in one optimizer step, with their padding."""
        return self.batch_sequences * self.model.seq_len

    @property
    def from_scratch(self) -> bool:
        """Whether the run starts from no other model."""
        return not (self.training.init_from or self.training.resume_from)

    def must_match_on_resume(self) -> dict[str, Any]:
        """Return the settings that a resume may not change. With `grpo`, where a reply ends is one."""
        limits = self.generation.model_dump(include={"max_new_tokens", "stop"}) if self.grpo else {}
        return super().must_match_on_resume() | {f"generation.{key}": value for key, value in limits.items()}

    @property
    def optimizer_name(self) -> str:
        """The optimizer that is used. LoRA's thin matrices and GRPO's noisy gradients get AdamW in Muon's place."""
        return "adamw" if self.optimizer.name == "muon" and (self.lora or self.grpo) else self.optimizer.name

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if not self.run_dir.strip():
            raise ValueError("run_dir is empty. Name a folder.")
        if self.from_scratch and self.model.size is None:  # a base model or a size may still fill in keys
            self.model.check_shape()
        if self.from_scratch and (self.lora or self.grpo):
            raise ValueError("lora and grpo need a trained model. Name one in training.init_from.")
        return self


# Each section's class by its name in a settings file, and each setting's field by its dotted name.
_CLASSES = {section.__name__.removesuffix("Config").lower(): section for section in Section.__subclasses__()}
SECTIONS = {name: _CLASSES[name] for name in Config.model_fields if name in _CLASSES}
FIELDS = {f"{name}.{key}": field for name, each in SECTIONS.items() for key, field in each.model_fields.items()}
FIELDS |= Config.model_fields
