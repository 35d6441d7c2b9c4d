"""The settings of a run, with their types, defaults and meanings. docs/settings.md is generated from them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from config.data import DataConfig, TokenizerConfig
from config.model import ModelConfig
from config.section import BelowOne, Count, Fraction, MayChange, Natural, NonNegative, Positive, Section

LoraTarget = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

RUN_LENGTH_KEYS = ("max_steps", "max_tokens", "num_epochs", "tokens_per_parameter", "max_minutes")
Schedule = Literal["constant", "step", "cosine", "wsd"]


class StageConfig(Section):
    """One of `training.stages`. It lasts until the next, and a key that it leaves out has the run's own value."""

    start: BelowOne
    """Where the stage starts, as a fraction of the run's tokens."""
    seq_len: Count | None = None
    """A shorter context, which divides `model.seq_len`. The same tokens then come in shorter rows."""
    batch_size: Count | None = None
    """The stage's `training.batch_size`, which still counts sequences of `model.seq_len`."""
    weights: dict[str, NonNegative] | None = None
    """The mixture's weights, by the names of its sources. A source that is not named keeps its own."""


class TrainingConfig(Section):
    """The run's length, its loss, its starting point, and what happens along the way."""

    batch_size: Count = 16
    """The number of sequences in one optimizer step, over all ranks. With `grpo`, the number of questions."""
    micro_batch_size: MayChange[Count | None] = None
    """The most sequences in one forward pass. If unset, it is what fits on CUDA, and about 4,096 tokens elsewhere."""
    max_steps: Count | None = None
    """The length of the run in steps. Set at most one of the five lengths. With none, a run is one epoch."""
    max_tokens: Count | None = None
    """The length of the run in tokens, rounded up to whole steps."""
    num_epochs: Count | None = None
    """The length of the run in epochs."""
    tokens_per_parameter: Positive | None = None
    """The length of the run in tokens for each parameter of the model, counted as `model.size` counts them."""
    max_minutes: Positive | None = None
    """The length of the run in minutes of training. The speed is measured at the start, and fixes the steps."""
    stages: list[StageConfig] | None = None
    """Parts of the run with [another context, batch or mixture](training.md#stages). `[]` keeps them constant."""
    softmax_sample: Natural | None = None
    """How many vocabulary entries [the training loss samples](recipe.md#the-additions). 0 takes them all."""
    label_smoothing: BelowOne = 0.0
    """Label smoothing for the training loss. Validation is never smoothed."""
    z_loss: NonNegative = 0.0
    """The weight of the squared log of the softmax's normaliser, logged as `train/z_loss`. PaLM used 1e-4."""
    input_noise: BelowOne = 0.0
    """The fraction of input tokens that are replaced by random ones, for [repeated data](recipe.md#repeated-data)."""
    average_share: Fraction = 0.0
    """The run ends on the mean of its weights over this last fraction of its length."""
    init_from: str | None = None
    """A model whose weights, architecture and tokenizer this run starts from."""
    resume_from: str | None = None
    """Another run's checkpoint to continue in this run folder, with its optimizer state and its place in the data."""
    skip_batches: Natural = 0
    """With `resume_from`, the number of batches to pass over first."""
    allow_changed_model: MayChange[bool] = False
    """Load weights even if the code in `model/` no longer computes what they were trained with."""
    max_skipped_steps: MayChange[Count] = 10
    """The run stops after this many non-finite gradients in a row."""
    log_every: MayChange[Count] = 10
    """The number of steps between log entries."""
    validate_every: MayChange[Natural] = 500
    """The steps between validations. If unset, a short run still gets eight. With 0, only the end is validated."""
    checkpoint_every: MayChange[Natural] = 500
    """The number of steps between checkpoints. 0 turns these checkpoints off."""
    checkpoint_minutes: MayChange[Positive | None] = 15.0
    """A checkpoint is also saved when the last one is this many minutes old. `null` turns that off."""
    checkpoint_percent: MayChange[Annotated[float, Field(gt=0, le=100)] | None] = None
    """A milestone checkpoint, which is never removed, is saved at each multiple of this percentage of the run."""
    keep_last: MayChange[Count] = 3
    """How many of the newest checkpoints are kept, besides the best, the milestones and the one before the decay."""
    export_milestones: MayChange[list[Literal["transformers", "gguf"]]] = []
    """The formats to write under `exports/` at each milestone and at the end."""
    tasks: MayChange[list[str]] = []
    """The tasks to score during the run, each as `NAME`, `NAME=FILE`, `core` or `core=FOLDER`."""
    tasks_every: MayChange[Natural] = 0
    """The number of steps between task scores. With 0, tasks are scored at each validation."""
    task_limit: MayChange[Count | None] = None
    """The most items to score from each task file, and from each task of CORE."""

    @property
    def epochs(self) -> int | None:
        """The length of the run in epochs, unless it has another unit."""
        has_other_length = any(getattr(self, key) for key in RUN_LENGTH_KEYS if key != "num_epochs")
        return None if has_other_length else self.num_epochs or 1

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
    """`muon` uses Muon for the blocks' matrices and AdamW for the rest. `adamw` uses AdamW for everything."""
    lr: Positive | None = None
    """The peak learning rate. Under `muon` it is Muon's, which is about ten times a typical AdamW learning rate."""
    embedding_multiple: Positive | None = None
    """Under `muon`, the embeddings' learning rate as a multiple of `lr`."""
    head_multiple: Positive | None = None
    """Under `muon`, the learning rate of the output head, or of a tied table, as a multiple of `lr`."""
    norm_multiple: Positive | None = None
    """Under `muon`, the learning rate of norms, other vectors and scalars, as a multiple of `lr`."""
    momentum: BelowOne | None = None
    """Muon's momentum."""
    muon_update: Literal["refined", "original"] | None = None
    """`refined`, the default, has [four changes](recipe.md#the-update) to the `original` Muon."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """AdamW's betas."""
    weight_decay: NonNegative | None = None
    """The peak decoupled weight decay. `muon` applies it to the blocks' matrices, and `adamw` to all matrices."""
    table_decay_multiple: NonNegative = 0.0
    """Under `muon`, how fast the embeddings and the head decay, as a multiple of the blocks' `lr * weight_decay`."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. `null` turns clipping off."""
    schedule: Schedule = "wsd"
    """The learning-rate schedule after the warm-up. `wsd` is warmup-stable-decay."""
    weight_decay_schedule: Schedule = "constant"
    """The weight decay's schedule. It has no warm-up."""
    warmup_steps: Natural | None = None
    """The number of steps of linear learning-rate warm-up."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.6
    """For `wsd`, the last fraction of the run, over which the value falls linearly."""
    final_share: Fraction = 0.05
    """For `wsd` and `cosine`, the final value as a fraction of the peak."""
    drop_at: list[Fraction] = [0.8, 0.9]
    """For `step`, the fractions of the run at which the value drops."""
    drop_factor: Fraction = 0.316
    """For `step`, the factor that each drop multiplies the value by."""


class LoraConfig(Section):
    """Trains low-rank adapters only, with AdamW. It needs `training.init_from`, and `"lora": {}` takes the defaults."""

    rank: Count = 8
    """The rank of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: Annotated[list[LoraTarget], Field(min_length=1)] = ["q_proj", "v_proj"]
    """The projections that get an adapter."""


class GrpoConfig(Section):
    """[Learning from rewards](chat.md). It needs `training.init_from`, and `"grpo": {}` takes the defaults."""

    reward: str = "exact_match"
    """An entry of `REWARDS` in `finetuning/grpo/rewards.py`, which has `exact_match` and `last_number`."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of replies to each question. `generation.max_new_tokens` limits their length."""
    temperature: Positive = 1.0
    """The temperature at which they are sampled."""


class RuntimeConfig(Section):
    """Where and how the arithmetic runs."""

    device: MayChange[Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]] = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` takes CUDA if there is a card, then MPS, and then the CPU."""
    precision: MayChange[Literal["fp16", "bf16", "fp32", "auto"]] = "auto"
    """The mixed precision on a GPU. `auto` is bf16 on Ampere and later cards, and fp16 elsewhere."""
    cpu_precision: MayChange[Literal["fp16", "bf16", "fp32", "auto"]] = "auto"
    """The mixed precision on the CPU. `auto` is bf16 where [that is faster](install.md#the-cpu), and fp32 elsewhere."""
    compile: MayChange[bool | Literal["auto"]] = "auto"
    """Whether to use `torch.compile`. `auto` does so if the run is long enough, and goes on eagerly if it fails."""
    strategy: MayChange[Literal["ddp", "fsdp"]] = "ddp"
    """How the ranks under `torchrun` share the model."""
    rank_timeout_seconds: MayChange[Positive] = 300.0
    """How long ranks wait for one that does not answer before they fail, so that `torchrun` can restart them."""
    activation_checkpointing: MayChange[bool] = False
    """Recompute each block in the backward pass. This saves memory, and costs about a third more arithmetic."""
    detect_anomaly: MayChange[bool] = False
    """Turn on autograd's anomaly detection, which is slow."""


class LoggingConfig(Section):
    """What is recorded besides the standard metrics."""

    tensorboard_dir: MayChange[str | None] = None
    """Where TensorBoard's files go. If unset, it is `tensorboard` in the run folder."""
    wandb: MayChange[str | None] = None
    """A Weights & Biases project, or `entity/project`, that the run is also sent to. It needs `pip install wandb`."""
    wandb_samples: MayChange[bool] = False
    """Also send the samples to Weights & Biases. They can hold text from the data."""
    loss_log: MayChange[bool] = False
    """Also write `loss.tsv`, with the time, the step, the loss and the validation loss."""
    layer_norms: MayChange[bool] = False
    """Log each parameter's gradient norm and update norm."""
    profile_steps: MayChange[tuple[Count, Count] | None] = None
    """The first and the last step of a profiler trace, which is written to `profile.json`."""
    sample_prompts: MayChange[list[str]] = [""]
    """The prompts that the model continues at each validation. A chat run without any uses its validation data."""


class GenerationConfig(Section):
    """The defaults for sampling, during training and in `generate.py`."""

    temperature: MayChange[NonNegative] = 0.8
    """The sampling temperature. 0 is greedy decoding."""
    top_k: MayChange[Count | None] = None
    """Sample only among this many of the likeliest tokens."""
    top_p: MayChange[Annotated[float, Field(gt=0, le=1)]] = 1.0
    """Sample only among the likeliest tokens that together hold this much probability."""
    repetition_penalty: MayChange[Positive] = 1.0
    """Above 1, tokens that are already in the prompt or the output become less likely."""
    max_new_tokens: MayChange[Count] = 128
    """The most tokens to generate."""
    stop: MayChange[list[Annotated[str, Field(min_length=1)]]] = []
    """Strings that end the output, and are left out of it."""
    seed: MayChange[Annotated[int, Field(ge=0, lt=2**63)] | None] = None
    """The seed for sampling. If unset, each call gives another sample."""
    batch_size: MayChange[Count | None] = None
    """The most replies to generate at once. If unset, it is what the free memory holds, up to 512."""


class Config(Section):
    """The settings at the top level, beside the sections."""

    run_dir: MayChange[str] = "runs/default"
    """The run folder. With a settings file or a preset, the default is `runs/` followed by its name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 23
    """The seed for the initial weights, the order of the data and dropout."""
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig
    training: TrainingConfig = TrainingConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    grpo: GrpoConfig | None = None
    runtime: RuntimeConfig = RuntimeConfig()
    logging: LoggingConfig = LoggingConfig()
    generation: GenerationConfig = GenerationConfig()

    @property
    def batch_sequences(self) -> int:
        """The number of sequences in one optimizer step. With `grpo`, each reply is one."""
        return self.training.batch_size * (self.grpo.group_size if self.grpo else 1)

    @property
    def batch_tokens(self) -> int:
        """The number of tokens in one optimizer step. With `grpo` it is the most, since replies end when they will."""
        return self.batch_sequences * self.model.seq_len

    @property
    def from_scratch(self) -> bool:
        """Whether the run starts from no other model."""
        return not (self.training.init_from or self.training.resume_from)

    @property
    def trains_all_weights(self) -> bool:
        """Whether every weight needs a gradient and the optimizer's state."""
        return self.lora is None

    def must_match_on_resume(self) -> dict[str, Any]:
        """With `grpo`, where a reply ends is part of the recipe too."""
        limits = self.generation.model_dump(include={"max_new_tokens", "stop"}) if self.grpo else {}
        return super().must_match_on_resume() | {f"generation.{key}": value for key, value in limits.items()}

    @property
    def optimizer_name(self) -> str:
        """The optimizer that is used. LoRA's thin matrices and GRPO's noisy gradients get AdamW in Muon's place."""
        if self.optimizer.name == "muon" and (self.lora or self.grpo):
            return "adamw"
        return self.optimizer.name

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if not self.run_dir.strip():
            raise ValueError("run_dir is empty, perhaps because a shell variable is not set. Name a folder.")
        if self.from_scratch and self.model.size is None:  # a base model or a size may still fill in keys
            self.model.check_shape()
        if self.from_scratch and (self.lora or self.grpo):
            raise ValueError(
                f"{'lora' if self.lora else 'grpo'} needs a trained model. Name one in training.init_from."
            )
        return self


# Each section's class by its name in a settings file, and each setting's field by its dotted name.
_CLASSES = {section.__name__.removesuffix("Config").lower(): section for section in Section.__subclasses__()}
SECTIONS = {name: _CLASSES[name] for name in Config.model_fields if name in _CLASSES}
FIELDS = {f"{name}.{key}": field for name, each in SECTIONS.items() for key, field in each.model_fields.items()}
FIELDS |= Config.model_fields
