"""One optimizer step: accumulate over micro-batches, unscale, clip, update. The host never waits for the device."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from checkpoint import is_sharded
from config import UserError, notice
from data import Batch
from model import GPT, IGNORED, Objective, Precision
from training.building import custom_class
from training.hardware import expected_memory, largest_that_fits
from training.optimizer import build_optimizer
from training.parallel import World, gradient_sync
from training.plan import Plan

OptimizerArgument = torch.optim.Optimizer | Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None
PASS_TOKENS = {"cuda": 65_536, "other": 4096}  # the most in one pass, unless the settings say otherwise


class Learner:
    def __init__(
        self, objective: Objective, given: OptimizerArgument, plan: Plan, precision: Precision, world: World
    ) -> None:
        self.objective, self.model, self.config = objective, objective.model, plan.config
        self.precision, self.world = precision, world
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.is_sharded = is_sharded(self.parameters[0])
        self.optimizer: torch.optim.Optimizer
        if given is None:
            settings = self.config.optimizer.model_copy(update={"name": "adamw"} if self.config.lora else {})
            self.optimizer = build_optimizer(self.model, settings, world.mesh)
        else:
            self.optimizer = given if isinstance(given, torch.optim.Optimizer) else given(self.parameters)
        # `initial_lr` is torch's own name for a peak, and lets an optimizer serve a second Trainer.
        for group in self.optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
            group.setdefault("initial_weight_decay", group.get("weight_decay", 0.0))
        self.scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.name == "fp16")
        self.skipped = torch.zeros((), device=precision.device)
        self.skipped_in_a_row = torch.zeros((), device=precision.device)

        self.compiled: dict[tuple[nn.Module, str], Callable[..., Any]] = {}
        self.module: nn.Module = objective  # what a pass calls
        most_rows = -(-self.config.training.batch_size // world.size)
        self.passes = -(-most_rows // (self.config.training.micro_batch_size or self.fitting_rows(most_rows, plan)))
        self.pass_rows = -(-most_rows // self.passes)
        if world.size > 1 and not self.is_sharded:
            self.module = DistributedDataParallel(objective, gradient_as_bucket_view=True)

    def fitting_rows(self, rows: int, plan: Plan) -> int:
        device = self.precision.device
        rows = min(rows, max(1, PASS_TOKENS.get(device.type, PASS_TOKENS["other"]) // self.config.model.seq_len))
        if device.type != "cuda":
            return rows
        room = 0.9 * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
        estimate = partial(expected_memory, self.config, plan.vocab_size, self.precision, ranks=self.world.size)
        while rows > 1 and sum(estimate(rows).values()) > room:
            rows //= 2
        # Sharded ranks go by the estimate alone: one that ran out of memory would leave the others in a collective.
        return self.world.least(rows if self.is_sharded else largest_that_fits(rows, self.rehearse))

    def rehearse(self, rows: int, passes: int = 2) -> None:
        """Passes on blank rows, which leave no trace. The second starts with gradients in memory, as most do."""
        blank = torch.zeros(rows, self.config.model.seq_len, dtype=torch.long)
        batch = Batch(blank, blank.clone(), blank.clone() if self.config.data.isolates_documents else None)
        try:
            for _ in range(passes):
                self.run_pass(batch, torch.ones((), device=self.precision.device))
        finally:
            self.optimizer.zero_grad()

    def compile(self) -> float:
        """Returns the seconds that it took. One block is compiled, and serves all; the embedding stays eager."""
        start, model = time.perf_counter(), self.model
        # FSDP's hooks must stay outside the graphs, so `forward` is compiled and not the call.
        places: list[tuple[nn.Module, str]] = [(model, "forward")]
        if isinstance(model, GPT):
            places = [*((module, "forward") for module in (*model.blocks, model.norm)), (self.objective, "fused_loss")]
        torch.compiler.reset()  # or the graphs of earlier runs in this process would count as recompilations
        options: dict[str, Any] = {"fullgraph": custom_class(model) is None, "dynamic": False}
        self.compiled = {(module, name): torch.compile(getattr(module, name), **options) for module, name in places}
        notice("Compiling. This takes up to a minute or two the first time, and seconds after that.")
        try:
            self.rehearse(self.pass_rows, passes=1)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise UserError(f"torch.compile failed. Set runtime.compile to false. {str(error)[:1000]}") from error
        self.precision.synchronize()
        return time.perf_counter() - start

    @contextmanager
    def using_compiled(self) -> Iterator[None]:
        """Only for training passes: the other shapes of validation, samples and callbacks would recompile."""
        for (module, name), function in self.compiled.items():
            vars(module)[name] = function
        try:
            yield
        finally:
            for module, name in self.compiled:
                del vars(module)[name]

    def run_pass(self, batch: Batch, scale: Tensor) -> Tensor:
        batch = batch.to(self.precision.device)
        with self.using_compiled():
            with self.precision.autocast():
                summed_loss = self.module(batch.tokens, batch.targets, batch.positions, scale)
            (summed_loss * scale).backward()
        return summed_loss.detach()

    def step(self, batch: Batch, rate_share: float, decay_share: float) -> dict[str, Any]:
        """`batch` is that of all ranks. The results are still on the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * rate_share
            if "weight_decay" in group:
                group["weight_decay"] = group["initial_weight_decay"] * decay_share
        self.optimizer.zero_grad()
        loss_scale = self.scaler.scale(torch.ones((), device=self.precision.device))
        with torch.autograd.set_detect_anomaly(self.config.runtime.detect_anomaly):
            loss = self.accumulate(batch, loss_scale)
        gradient_norm = self.update()
        first = self.optimizer.param_groups[0]
        return {
            "train/loss": loss,
            "train/lr": first["lr"],
            "train/weight_decay": first.get("weight_decay", 0.0),
            "train/grad_norm": gradient_norm,
            "train/loss_scale": loss_scale,
            "train/skipped_steps": self.skipped,
        }

    def accumulate(self, batch: Batch, loss_scale: Tensor) -> Tensor:
        """Every scored token of the whole batch weighs the same, however the rows are dealt out."""
        scored = max(1, int((batch.targets != IGNORED).sum()))
        scale = loss_scale * (self.world.size / scored)  # the ranks' gradients are averaged, and we want their sum
        start, end = (len(batch.tokens) * rank // self.world.size for rank in (self.world.rank, self.world.rank + 1))
        total = torch.zeros_like(loss_scale)
        for index in range(self.passes):
            first = start + index * self.pass_rows
            rows = batch.rows(first, max(0, min(self.pass_rows, end - first)), self.pass_rows)
            with gradient_sync(self.module, index == self.passes - 1):
                total += self.run_pass(rows, scale)
        return self.world.sum(total) / scored

    def update(self) -> Tensor:
        """All ranks see the same gradient norm, so all skip a non-finite step together, in every precision."""
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm: Any = nn.utils.get_total_norm(gradients)
        if limit := self.config.optimizer.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, limit, norm)
        norm = norm.full_tensor() if is_sharded(norm) else norm
        overflow = (~norm.isfinite()).float()
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            self.optimizer.found_inf = overflow  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not overflow.item():
            self.optimizer.step()
        self.scaler.update()
        self.skipped = self.skipped + overflow
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * overflow
        return norm
