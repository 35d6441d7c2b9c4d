"""The default learning rates of LoRA and GRPO, which replace those of launch/recipe.py."""

from config import Config


def optimizer_defaults(config: Config) -> dict[str, float]:
    """Return AdamW's learning rate and weight decay for a run with a `lora` or a `grpo` section."""
    width = config.model.d_model
    if config.grpo:  # falls to the 1e-6 that is usual for models of billions of parameters
        lr = 2e-4 * min(1.0, 64 / width) ** 1.25 * (10 if config.lora else 1)
    else:  # narrow models need more than LoRA's usual rate
        lr = 1e-3 * max(1.0, 576 / width) ** 0.5
    return {"lr": lr, "weight_decay": 0.0}
