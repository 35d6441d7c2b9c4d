"""The rule for the default rates, and which parameter gets which. docs/training.md gives the reasons."""

from typing import Any

from torch import nn

from config import Config, OptimizerConfig
from training.muon import MuonAdamW

# The run at which the constants below were tuned. The exponents carry them from there to published large runs.
TUNED_WIDTH, TUNED_BATCH_TOKENS, TUNED_STEPS = 128, 4096, 244
FINE_TUNING_SHARE = 0.2


def resolve_optimizer(config: Config, total_steps: int) -> OptimizerConfig:
    """The optimizer's settings, with the unset ones filled in."""
    length = (TUNED_STEPS / max(total_steps, 100)) ** 0.25  # longer runs take smaller steps, and average over more
    batch = (config.training.batch_size * config.model.seq_len / TUNED_BATCH_TOKENS) ** 0.125
    width = (TUNED_WIDTH / config.model.d_model) ** 0.5
    share = FINE_TUNING_SHARE if config.training.init_from else 1.0
    adamw = {"betas": (0.9, 0.95), "warmup_steps": total_steps // 20}
    if config.lora:
        return with_defaults(config.optimizer, adamw | {"lr": 0.001, "weight_decay": 0.0})
    if config.optimizer.name == "adamw":
        return with_defaults(
            config.optimizer, adamw | {"lr": 0.003 * length * batch * width * share, "weight_decay": 0.1}
        )
    head = 0.16 * batch * width
    defaults = {
        "lr": 0.05 * length * share,
        "head_multiple": head,
        # Trained embeddings and norms may have any scale, so in fine-tuning they take the head's cautious rate.
        "embedding_multiple": head if config.training.init_from else 7.0 * batch,
        "norm_multiple": head if config.training.init_from else length,
        "momentum": min(1 - 0.1 * length, 0.95),
        "betas": (min(1 - 0.4 * length, 0.8), 0.99),
        "weight_decay": 0.1,
        "warmup_steps": max(2, total_steps // 100),
    }
    return with_defaults(config.optimizer, defaults)


def with_defaults(settings: OptimizerConfig, defaults: dict[str, Any]) -> OptimizerConfig:
    unset = {key for key, value in settings if value is None and key != "max_grad_norm"}  # whose None means off
    return settings.model_copy(update={key: defaults[key] for key in unset & defaults.keys()})


def role_of(name: str, parameter: nn.Parameter, model: nn.Module) -> str:
    """Mostly by kind and not by name, so that a user's own model is sorted too."""
    if parameter.ndim < 2:
        return "norm"
    if any(parameter is module.weight for module in model.modules() if isinstance(module, nn.Embedding)):
        # A table that also serves as the head could not bear the embeddings' high rate.
        return "embedding" if name == "embedding.weight" and getattr(model, "head", None) is not None else "head"
    return "head" if parameter.ndim > 2 or name.endswith("head.weight") else "matrix"


def build_optimizer(model: nn.Module, settings: OptimizerConfig, mesh: Any = None) -> MuonAdamW:
    """`settings` are resolved. The first group has the rate `settings.lr`."""
    roles: dict[str, list[nn.Parameter]] = {"matrix": [], "head": [], "embedding": [], "norm": []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            roles[role_of(name, parameter, model)].append(parameter)
    adamw = {"lr": settings.lr, "betas": settings.betas, "eps": 1e-10}
    decay = {"weight_decay": settings.weight_decay}
    groups: list[dict[str, Any]]
    if settings.name == "adamw":
        matrices = roles["matrix"] + roles["head"] + roles["embedding"]
        groups = [{"params": matrices, **adamw, **decay}, {"params": roles["norm"], **adamw}]
    else:
        groups = [{"params": roles.pop("matrix"), "lr": settings.lr, "momentum": settings.momentum, **decay}]
        for role, parameters in roles.items():
            groups.append({"params": parameters, **adamw, "lr": settings.lr * getattr(settings, f"{role}_multiple")})
    return MuonAdamW([group for group in groups if group["params"]], mesh)
