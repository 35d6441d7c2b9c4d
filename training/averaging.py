"""The mean of the weights over the end of a run, which is less noisy than the weights of any one step."""

import torch
from torch import nn

from checkpoint import local_part


class WeightAverage:
    """Averages over the last `share` of a run. After the last step, the mean becomes the model's weights."""

    def __init__(self, model: nn.Module, share: float) -> None:
        self.start = 1 - share
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad and share}
        # Made now, so that the search for a micro-batch sees their memory.
        self.means = {f"{name}/mean": torch.zeros_like(each) for name, each in self.parameters.items()}
        self.steps = 0  # whose weights are in the mean

    @torch.no_grad()
    def note_step(self, before: float, after: float) -> None:
        """Add the weights of a step that has taken the run from one fraction of its length to the other."""
        if not self.means or (before + after) / 2 < self.start:
            return
        self.steps += 1
        means = [local_part(mean) for mean in self.means.values()]
        weights = [local_part(parameter) for parameter in self.parameters.values()]
        torch._foreach_lerp_(means, weights, 1 / self.steps)
        if after >= 1:
            torch._foreach_copy_(weights, means)
