"""A LoRA checkpoint holds the frozen weights, and beside them the adapters, whose names have `.lora_` in them."""

import torch
from torch import Tensor, nn

from checkpoint import Checkpoint
from checkpoint.stored_model import StoredModel
from checkpoint.tensors import read_tensors


def read_adapters(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint's adapters, all in fp32."""
    adapters = {name: torch.empty(shape) for name, shape in checkpoint.shapes("model").items() if ".lora_" in name}
    if adapters:
        read_tensors(checkpoint.path / "model", adapters)
    return adapters


def is_transposed(layer: nn.Module) -> bool:
    """Return whether a layer's weight is (in, out), as GPT-2's are."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


class AdaptedModel(StoredModel):
    """Loads the model of a checkpoint, with any adapters merged into its weights."""

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the stored tensors, without the adapters."""
        return {name: shape for name, shape in super().tensor_shapes().items() if ".lora_" not in name}

    def load_into(self, model: nn.Module, strict: bool = True) -> None:
        """Fill the model, and merge the adapters unless it goes on training them."""
        super().load_into(model, strict)
        lora = self.checkpoint.config.lora
        if lora is None or getattr(model, "continues_adapters", False):
            return
        adapters = read_adapters(self.checkpoint)
        for name, weight in model.state_dict().items():
            layer = name.removesuffix(".weight")
            if f"{layer}.lora_rows" in adapters:
                weight[adapters[f"{layer}.lora_ids"].long()] += adapters[f"{layer}.lora_rows"].to(weight)
            if f"{layer}.lora_A.weight" in adapters:
                change = adapters[f"{layer}.lora_B.weight"] @ adapters[f"{layer}.lora_A.weight"]
                change = change.T if is_transposed(model.get_submodule(layer)) else change
                weight += change.to(weight) * (lora.alpha / lora.rank)
