"""The default rates, and which parameter gets which. docs/training.md gives the rule's reasons."""

from typing import Any

from torch import nn

from config import Config, OptimizerConfig
from training.muon import MuonAdamW

# The run at which the rates were tuned. The exponents carry them from there to published large runs.
TUNED_WIDTH, TUNED_BATCH_TOKENS, TUNED_STEPS = 128, 4096, 244
MUON_RATE, ADAMW_RATE, LORA_RATE = 0.05, 0.003, 0.001
BATCH_EXPONENT, STEPS_EXPONENT = 0.0, -0.25
FINE_TUNING_SHARE = 0.2
# AdamW's rates beside Muon, as multiples of Muon's.
EMBEDDING_MULTIPLE, HEAD_MULTIPLE, NORM_MULTIPLE = 7.0, 0.2, 0.36


def resolve_optimizer(config: Config, total_steps: int) -> OptimizerConfig:
    """The optimizer's settings, with every unset one filled in."""
    batch_tokens = config.training.batch_size * config.model.seq_len
    scale = (batch_tokens / TUNED_BATCH_TOKENS) ** BATCH_EXPONENT * (
        max(total_steps, 50) / TUNED_STEPS
    ) ** STEPS_EXPONENT
    scale *= FINE_TUNING_SHARE if config.training.init_from else 1
    defaults: dict[str, Any] = {"betas": (0.9, 0.95), "warmup_steps": max(total_steps // 50, min(5, total_steps // 10))}
    if config.lora:
        defaults |= {"lr": LORA_RATE, "weight_decay": 0.0}
    elif config.optimizer.name == "adamw":
        defaults |= {"lr": ADAMW_RATE * scale * (TUNED_WIDTH / config.model.d_model) ** 0.5, "weight_decay": 0.1}
    else:
        defaults |= {"lr": MUON_RATE * scale, "weight_decay": 0.1, "betas": (0.8, 0.97)}
    return with_defaults(config.optimizer, defaults)


def with_defaults(settings: OptimizerConfig, defaults: dict[str, Any]) -> OptimizerConfig:
    unset = [key for key in ("lr", "betas", "weight_decay", "warmup_steps") if getattr(settings, key) is None]
    return settings.model_copy(update={key: defaults[key] for key in unset})


def role_of(name: str, parameter: nn.Parameter, model: nn.Module) -> str:
    """By kind and not by name, so that a user's own model is sorted too."""
    if parameter.ndim < 2:
        return "norm"
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    if any(parameter is table for table in tables):
        # Only our untied table starts at the scale that the embeddings' high rate suits.
        return "embedding" if name == "embedding.weight" and getattr(model, "head", None) is not None else "head"
    is_head = parameter.ndim > 2 or name.endswith("head.weight")
    return "head" if is_head else "matrix"


def build_optimizer(
    model: nn.Module, settings: OptimizerConfig, d_model: int, fine_tuning: bool, mesh: Any = None
) -> MuonAdamW:
    """`settings` are resolved. The first group has the rate `settings.lr`."""
    roles: dict[str, list[nn.Parameter]] = {"matrix": [], "head": [], "embedding": [], "norm": []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            roles[role_of(name, parameter, model)].append(parameter)
    assert settings.lr is not None
    adamw = {"lr": settings.lr, "betas": settings.betas, "eps": 1e-10}
    decay = {"weight_decay": settings.weight_decay}
    groups: list[dict[str, Any]]
    if settings.name == "adamw":
        groups = [
            {"params": roles["matrix"] + roles["head"] + roles["embedding"], **adamw, **decay},
            {"params": roles["norm"], **adamw},
        ]
    else:
        head = HEAD_MULTIPLE * (TUNED_WIDTH / d_model) ** 0.5
        # Trained embeddings and norms may have any scale, so in fine-tuning they take the head's cautious rate.
        multiples = {
            "head": head,
            "embedding": head if fine_tuning else EMBEDDING_MULTIPLE,
            "norm": head if fine_tuning else NORM_MULTIPLE,
        }
        groups = [{"params": roles["matrix"], "lr": settings.lr, "momentum": settings.momentum, **decay}]
        groups += [
            {"params": roles[role], **adamw, "lr": settings.lr * multiple} for role, multiple in multiples.items()
        ]
    return MuonAdamW([group for group in groups if group["params"]], mesh)
