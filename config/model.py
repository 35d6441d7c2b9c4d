"""The settings of the `model` section."""

from typing import Annotated, Literal, Self

from pydantic import Field

from config.messages import UserError
from config.section import BelowOne, Count, Positive, Section

Ingredient = Literal["convolutions", "value_embeddings", "bigram_table", "bigram_signs", "attention_gate", "pointer"]
Width = Annotated[int, Field(gt=0, le=2**24)]


class ModelConfig(Section):
    """The decoder's architecture."""

    variant: Literal["standard", "speedrun"] = "standard"
    """`standard` is a Qwen3 or a Llama. [`speedrun`](recipe.md#the-speedrun-variant) learns faster."""
    leave_out: list[Ingredient] = []
    """The `speedrun` variant goes without these additions."""
    attention_convolution: bool = False
    """Whether the `speedrun` variant also convolves before attention."""
    bigram_rows_per_token: Count | None = None
    """The bigram table's rows for each vocabulary entry. The default is up to 32."""
    size: Count | Annotated[str, Field(pattern=r"^(auto|\d+(\.\d+)? ?[kKmMbB]?)$")] | None = None
    """A parameter count such as `"124M"`, or `"auto"`, [fills in](recipe.md#sizing) the unset shape keys."""
    seq_len: Count = 256
    """The context length, in tokens."""
    d_model: Width = 256
    """The width of the residual stream."""
    n_layers: Annotated[int, Field(gt=0, le=4096)] = 4
    """The number of blocks."""
    q_head: Count = 4
    """The number of query heads."""
    kv_head: Count = 2
    """The number of key-value heads. It must divide `q_head`."""
    head_dim: Width | None = None
    """The width of one head. The default is `d_model / q_head`."""
    d_ff: Width | None = None
    """The feed-forward layer's width. The default is `3 * d_model`."""
    dropout: BelowOne = 0.0
    """The dropout after the embeddings, attention and the feed-forward layer."""
    qk_norm: bool = True
    """Whether queries and keys are normalised, as in Qwen3 and unlike in Llama."""
    tie_embeddings: bool = False
    """Whether the embedding table is also the output head."""
    rope_theta: Positive | None = None
    """The base of the rotary frequencies. The default is `4 * seq_len`."""
    norm_eps: Positive = 1e-6
    """RMSNorm's epsilon."""

    @property
    def parameter_count(self) -> int | None:
        """`size` as a number, unless it is unset or `auto`."""
        if not isinstance(self.size, str):
            return self.size
        if self.size == "auto":
            return None
        factor = {"k": 1e3, "m": 1e6, "b": 1e9}.get(self.size[-1].lower(), 1)
        return max(1, round(float(self.size.rstrip("kKmMbB")) * factor))

    @property
    def head_width(self) -> int:
        """`head_dim`, or its default."""
        return self.head_dim or self.d_model // self.q_head

    @property
    def feed_forward_width(self) -> int:
        """`d_ff`, or its default."""
        return self.d_ff or 3 * self.d_model

    @property
    def rotary_base(self) -> float:
        """`rope_theta`, or its default."""
        return self.rope_theta or 4.0 * self.seq_len

    def has(self, ingredient: Ingredient) -> bool:
        """Whether the model has this addition of the `speedrun` variant."""
        return self.variant == "speedrun" and ingredient not in self.leave_out

    def resolved(self) -> Self:
        """Return a copy with every derived value written out."""
        derived = {"head_dim": self.head_width, "d_ff": self.feed_forward_width, "rope_theta": self.rotary_base}
        return self.model_copy(update=derived)

    def check_shape(self) -> None:
        """Refuse settings that do not fit together. This is no validator, since `init_from` may still fill in keys."""
        if self.leave_out and self.variant != "speedrun":
            raise UserError("model.leave_out applies only to model.variant=speedrun.")
        if self.q_head % self.kv_head:
            raise UserError(f"model.q_head ({self.q_head}) must be a multiple of model.kv_head ({self.kv_head}).")
        if self.head_dim is None and self.d_model % self.q_head:
            raise UserError(f"model.d_model ({self.d_model}) must be a multiple of model.q_head ({self.q_head}).")
        if self.head_width % 2:
            raise UserError(f"Rotary embeddings need an even head_dim, or d_model / q_head, not {self.head_width}.")
