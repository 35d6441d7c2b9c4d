"""The settings of the `optimizer` section."""

from typing import Annotated, Literal

from pydantic import Field

from config.section import BelowOne, Fraction, Natural, NonNegative, Positive, Section

Schedule = Literal["constant", "step", "cosine", "wsd"]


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
