"""The settings of LoRA and GRPO, whose defaults replace those of launch/recipe.py."""

from config import Config, UserError
from finetuning.grpo.rewards import REWARDS
from launch.recipe import filled_in


def prepare_settings(config: Config) -> Config:
    """Fill in AdamW's rates. With `grpo`, also make it a chat run, and refuse what assumes steps of a fixed shape."""
    width = config.model.d_model
    if config.grpo:  # falls to the 1e-6 that is usual for models of billions of parameters
        lr = 2e-4 * min(1.0, 64 / width) ** 1.25 * (10 if config.lora else 1)
    else:  # narrow models need more than LoRA's usual rate
        lr = 1e-3 * max(1.0, 576 / width) ** 0.5
    config = filled_in(config, {"optimizer.lr": lr, "optimizer.weight_decay": 0.0})
    if not config.grpo:
        return config
    if config.grpo.reward not in (*REWARDS, "given to the Trainer"):
        raise UserError(f"grpo.reward is {config.grpo.reward!r}, but the rewards are {', '.join(REWARDS)}.")
    keys = ["max_minutes", "tokens_per_parameter", "stages", "softmax_sample", "input_noise"]
    keys += [] if config.training.resume_from else ["max_tokens"]  # in which a branch inherits its length
    refused = {f"training.{key}": getattr(config.training, key) for key in keys}
    refused |= {"model.size": config.model.size, "runtime.compile": config.runtime.compile is True}
    for name, value in refused.items():
        if value:
            raise UserError(f"{name} does not go with grpo, whose replies are not known beforehand. Leave it out.")
    config.data.format = "chat"
    config.runtime.compile = False
    return config
