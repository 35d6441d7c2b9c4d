"""`torch.compile` for training: on which parts, and what to do when it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from config import UserError, notice
from launch import Plan
from model import LanguageModel, Objective

# Just below 1, the backward pass recomputes what is cheap, such as SwiGLU's product, and no matrix product.
MEMORY_BUDGET = {"cpu": 1.0, "cuda": 0.99}


@cache  # a timed run compiles twice, and the search for a micro-batch once for each try
def _announce_once() -> None:
    notice("Compiling. This takes up to a minute or two the first time, and seconds after that.")


class Compiler:
    """Compiles the model's parts and the loss. `reason` tells the start-up summary why it is `enabled` or not."""

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self.objective = objective
        self.plan = plan
        self.enabled = plan.execution.compiles
        self.reason = plan.execution.compile_reason
        self._compiled: dict[tuple[Any, str], Any] = {}  # by module and method name

    def compile(self, run_model: Callable[[], None]) -> None:
        """Compile for the shapes that `run_model` uses. With `runtime.compile=auto`, a failure leaves it eager."""
        if self.enabled:
            _announce_once()
            torch.compiler.reset()
            model = self.objective.model
            parts = model.compiled_parts() if isinstance(model, LanguageModel) else [model]
            methods = [(part, "forward") for part in parts]  # not __call__: FSDP's hooks stay outside the graph
            methods += [(self.objective, "summed_terms"), (self.objective, "sampled_terms")]
            self._compiled = {(module, name): torch.compile(getattr(module, name)) for module, name in methods}
            try:
                with torch._dynamo.config.patch(automatic_dynamic_shapes=False):  # a graph for one shape is faster
                    return run_model()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            self._compiled = {}
            if self.plan.config.runtime.compile is True:
                run_model()  # a fault of the model itself shows here, with a plain traceback
                raise UserError(f"torch.compile failed. Set runtime.compile to auto or false. {cause}")
            self.enabled = False
            self.reason = f"auto: compiling failed with {cause}"
        return run_model()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Use the compiled parts. Outside, the model is plain, so validation and samples never recompile."""
        if not self._compiled:
            yield
            return
        # DDP's graph splitting would cut each block in two, although its hooks already run between the blocks.
        dynamo = torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=64)
        budget = MEMORY_BUDGET[self.plan.precision.device.type]
        for (module, name), function in self._compiled.items():
            setattr(module, name, function)
        self.objective.is_compiled = True
        try:
            with dynamo, torch._functorch.config.patch(activation_memory_budget=budget):
                yield
        finally:
            self.objective.is_compiled = False
            for module, name in self._compiled:
                delattr(module, name)
