"""One optimizer step: accumulate over micro-batches, unscale, clip, update. The host never waits for the device."""

import copy
import gc
import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from checkpoint import Stage, is_sharded
from config import RunError
from data import Batch
from launch import Plan, World
from launch.memory import HEADROOM, best_size_up_to, keep_freed_memory, total_memory
from model import IGNORED, has_bf16_units
from model.precision import attention_for, to_device
from model.sampled_softmax import SoftmaxSample, draw_sample
from training.compiling import Compiler
from training.muon import MuonAdamW
from training.optimizer import OptimizerArgument, WeightAverage, make_optimizers
from training.sharding import average_gradients, distribute, gradient_norm, gradient_sync, local_values

LEAST_LOSS_SCALE = 1.0  # below it, most of an fp16 gradient would round to 0


class TrainStep:
    """A model on its device with its optimizer, and the two halves of a step: `forward_backward`, then `update`."""

    def __init__(
        self, plan: Plan, world: World, model: nn.Module, optimizer: OptimizerArgument, objective_class: type
    ) -> None:
        self.plan = plan
        self.config = plan.config
        self.precision = plan.precision
        self.world = world
        self.model = model
        device = plan.precision.device
        self.objective = objective_class(model, settings=self.config.training).train()
        self._distributed = distribute(self.objective, self.config.runtime.strategy, plan.precision, world)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.is_sharded = any(map(is_sharded, self.parameters))

        self.optimizers = make_optimizers(model, optimizer, self.config, plan.description.lr_is_given)
        self.optimizer, *self.row_optimizers = self.optimizers
        self.row_moments = {f"table {index}/moments": each.moments for index, each in enumerate(self.row_optimizers)}
        if isinstance(self.optimizer, MuonAdamW):
            in_bf16 = plan.precision.name == "bf16" if device.type == "cpu" else has_bf16_units(device)
            self.optimizer.iteration_dtype = torch.bfloat16 if in_bf16 else torch.float32
        self.initial_groups = [dict(group) for group in self.optimizer.param_groups]  # a checkpoint stores what changes
        self.average = WeightAverage(model, self.config.training.average_share)
        self.scaler = torch.amp.GradScaler(device.type, enabled=plan.precision.name == "fp16")
        # GradScaler unscales only through optimizers, so dummy ones hold the sharded and the whole parameters.
        shards = [parameter for parameter in self.parameters if is_sharded(parameter)]
        whole = [parameter for parameter in self.parameters if not is_sharded(parameter)]
        self._to_unscale = [Optimizer(parameters, {}) for parameters in (shards, whole) if parameters]
        self._one = torch.ones((), device=device)
        self.skipped_steps = torch.zeros((), device=device)
        self.skipped_in_a_row = torch.zeros((), device=device)

        self.compiler = Compiler(self.objective, plan)
        self.micro_batch_size = plan.execution.micro_batch_size  # in sequences of `model.seq_len`
        self._is_warm = False

    def forward_backward(self, batch: Batch, step: int = 0) -> dict[str, Any]:
        """Compute the gradients for `batch`, the global batch. Return the losses, still on the device.

        Every target weighs the same, however the batch is split.
        """
        micro_batches, sample = self._prepare(batch, self.plan.length.stage_at(step), step)
        target_count = max(1, int((batch.targets != IGNORED).sum()))
        # The ranks average their gradients, and we want their sum.
        scale = self.scaler.scale(self._one * (self.world.size / target_count))
        sums: dict[str, Tensor] = {}
        for micro_batch in micro_batches:
            with gradient_sync(self._distributed, enabled=micro_batch is micro_batches[-1]):
                self._accumulate(self._distributed, micro_batch, scale, sample)
            for name, value in self.objective.sums.items():
                sums[name] = sums[name] + value if name in sums else value
        average_gradients(self.parameters, self.row_optimizers, self.world)
        means = self.world.all_reduce_sum(torch.stack(list(sums.values()))) / target_count
        return {f"train/{name}": mean for name, mean in zip(sums, means, strict=True)}

    def update(self, lr_multiplier: float, weight_decay_multiplier: float) -> dict[str, Any]:
        """Unscale and clip the gradients, and step the optimizer at these fractions of its peak values."""
        metrics = self.skip_update(lr_multiplier, weight_decay_multiplier)
        for parameters in self._to_unscale:
            self.scaler.unscale_(parameters)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = gradient_norm(gradients, self.world)
        limit = self.config.optimizer.max_grad_norm
        if limit:
            torch._foreach_mul_([local_values(each) for each in gradients], (limit / (norm + 1e-6)).clamp(max=1.0))

        # The norm decides, in every precision, so that all ranks and all optimizers skip a step together.
        overflow = (~norm.isfinite()).float()
        for optimizer in self.optimizers:
            self._step(optimizer, overflow)
        if self.scaler.is_enabled():
            self.scaler.update()
            self.scaler.update(new_scale=self.scaler.scale(self._one).clamp(min=LEAST_LOSS_SCALE))
        self.skipped_steps = self.skipped_steps + overflow
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * overflow
        return metrics | {"train/grad_norm": norm, "train/skipped_steps": self.skipped_steps}

    def skip_update(self, lr_multiplier: float, weight_decay_multiplier: float) -> dict[str, Any]:
        """Set the learning rates and weight decays, and return the metrics of an empty step."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * lr_multiplier
                if "weight_decay" in group:
                    group["weight_decay"] = group["initial_weight_decay"] * weight_decay_multiplier
        first_group = self.optimizer.param_groups[0]
        metrics = {"train/lr": first_group["lr"], "train/grad_norm": 0.0, "train/skipped_steps": self.skipped_steps}
        if first_group["initial_weight_decay"] and self.config.optimizer.weight_decay_schedule != "constant":
            metrics["train/weight_decay"] = first_group["weight_decay"]
        if self.scaler.is_enabled():
            metrics["train/loss_scale"] = self.scaler.scale(self._one)
        return metrics

    def check_loss_scale(self) -> None:
        """Stop the run if fp16's loss scale has collapsed. This waits for the device."""
        if self.scaler.is_enabled() and self.scaler.get_scale() == LEAST_LOSS_SCALE:
            raise RunError(
                "Overflows have taken fp16's loss scale down to 1, where small gradients round to 0. "
                "Resume with bf16 or fp32 as the runtime.precision, or on a CPU the runtime.cpu_precision."
            )

    def warm_up(self) -> float:
        """Compile each stage's shape, and on CUDA find the micro-batch that fits. Return the seconds of compiling."""
        if self._is_warm:
            return 0.0
        start = time.perf_counter()
        device = self.precision.device
        if device.type == "cpu":
            keep_freed_memory(self.is_sharded)
        # Sharded ranks go by the estimate alone: one that ran out of memory would leave the others in a collective.
        if device.type == "cuda" and self.config.training.micro_batch_size is None and not self.is_sharded:
            self.search_micro_batch_size()
            torch.cuda.reset_peak_memory_stats(device)
        elif self.compiler.enabled:
            self.compiler.compile(self._rehearse)
        if isinstance(self.optimizer, MuonAdamW) and not self.is_sharded:
            self.optimizer.replicas = self.world.size  # only now, since each rank has searched on its own
        self._is_warm = True
        self.precision.synchronize()
        return time.perf_counter() - start if self.compiler.enabled else 0.0

    def search_micro_batch_size(self) -> None:
        """Lower `micro_batch_size` until a whole step fits on every rank."""
        sequences = math.ceil(self.config.batch_sequences / self.world.size)
        while True:
            try:
                self.compiler.compile(lambda: self._rehearse(with_update=True))
                break
            except torch.OutOfMemoryError:
                if self.micro_batch_size == 1:
                    raise
                self.micro_batch_size = best_size_up_to(self.micro_batch_size * 3 // 4, sequences)
            finally:
                gc.collect()  # a failed attempt's activations
                torch.cuda.empty_cache()  # NCCL allocates outside torch's cache
        smallest = self.world.all_reduce_min(self.micro_batch_size)
        if smallest < self.micro_batch_size:
            self.micro_batch_size = smallest
            self.compiler.compile(self._rehearse)

    def time_steps(self, seconds: float) -> float:
        """Train on random tokens for about `seconds`, which ruins the weights. Return the seconds per token."""
        self.warm_up()
        length = self.plan.length
        stage_tokens = length.stage_tokens(length.steps)
        seconds_per_token = 0.0
        for stage, tokens in zip(length.stages, stage_tokens, strict=True):
            batch = self._random_batch(stage)
            share = tokens / sum(stage_tokens)
            step_seconds = self._time_batch(batch, stage, count=1)
            if step_seconds < seconds:  # time it again, without a first step's overhead
                step_seconds = self._time_batch(batch, stage, count=max(2, round(share * seconds / step_seconds)))
            seconds_per_token += share * step_seconds / batch.tokens.numel()
        return seconds_per_token

    def _time_batch(self, batch: Batch, stage: Stage, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self.forward_backward(batch, stage.first_step)
            self.update(lr_multiplier=0.01, weight_decay_multiplier=1.0)
        self.precision.synchronize()
        return self.world.on_main(lambda: (time.perf_counter() - start) / count)

    def _rehearse(self, with_update: bool = False) -> None:
        """Run a micro-batch of each stage, and undo its effects."""
        device = self.precision.device
        held_back = int(HEADROOM * total_memory(device)) if with_update and self.micro_batch_size > 1 else 0
        reserve = torch.empty(held_back, dtype=torch.uint8, device=device)
        # Most optimizers need a real step to allocate their state. With state, a cancelled step is enough.
        is_real = with_update and not self.optimizer.state
        optimizer_state = copy.deepcopy(self.optimizer.state_dict()) if is_real else None
        changing = [*self.model.buffers(), *(self.model.parameters() if is_real else [])]
        originals = [tensor.detach().to("cpu", copy=True) for tensor in changing]
        scale = self._one / self.config.batch_tokens
        try:
            for stage in self.plan.length.stages:
                micro_batches, sample = self._prepare(self._random_batch(stage), stage, step=0)
                self._accumulate(self.objective, micro_batches[0], scale, sample)
                if with_update:  # peak memory is with optimizer state and gradients allocated
                    self._step(self.optimizer, overflow=self._one * (not is_real))
                    for optimizer in self.row_optimizers:
                        self._step(optimizer, overflow=self._one)
                    self._accumulate(self.objective, micro_batches[0], scale, sample)
        finally:
            del reserve
            self.model.zero_grad()
            for tensor, original in zip([*self.model.buffers(), *self.model.parameters()], originals, strict=False):
                tensor.detach().copy_(original)
            if optimizer_state:
                self.optimizer.load_state_dict(optimizer_state)

    def _random_batch(self, stage: Stage) -> Batch:
        rows = stage.batch_size * self.config.batch_sequences // self.config.training.batch_size
        generator = torch.Generator().manual_seed(0)  # all ranks must have the same batch
        tokens = torch.randint(self.plan.tokenizer.vocab_size, (rows, self.config.model.seq_len), generator=generator)
        positions = torch.arange(tokens.size(1)).repeat(rows, 1) if self.config.data.isolates_documents else None
        return Batch(tokens, tokens.roll(-1, dims=1), positions)

    def _prepare(self, batch: Batch, stage: Stage, step: int) -> tuple[list[Batch], SoftmaxSample | None]:
        """Zero the gradients, and return this rank's micro-batches and the step's sample of the vocabulary."""
        seed = self.config.seed
        batch = with_noise(batch, self.config.training.input_noise, self.plan.tokenizer.vocab_size, seed, step)
        cuts = self.config.model.seq_len // stage.seq_len
        batch = cut_rows(batch, cuts)
        self.model.zero_grad()
        self.optimizer.zero_grad()  # a user's may have further parameters
        for optimizer in self.row_optimizers:
            optimizer.select_rows(batch.tokens, batch.positions)
        sample = None
        if stage.softmax_sample:
            sample = draw_sample(batch.targets, self.plan.description.vocab_size, stage.softmax_sample, seed, step)
            sample = SoftmaxSample(*(to_device(each, self.precision.device) for each in sample))

        # The micro-batches are padded to the same shape and number on every rank.
        rows = len(batch.tokens)
        count = math.ceil(rows / self.world.size / (self.micro_batch_size * cuts))
        size = math.ceil(rows / self.world.size / count)
        start = rows * self.world.rank // self.world.size
        end = rows * (self.world.rank + 1) // self.world.size
        firsts = range(start, start + count * size, size)
        return [batch.rows(first, max(0, min(size, end - first)), size) for first in firsts], sample

    def _accumulate(self, module: nn.Module, batch: Batch, scale: Tensor, sample: SoftmaxSample | None) -> None:
        batch = batch.to(self.precision.device)
        is_planned = any(batch.tokens.size(1) == stage.seq_len for stage in self.plan.length.stages)
        fixed_lengths = is_planned and not getattr(self.model, "lengths_vary", False)
        detect_anomaly = torch.autograd.set_detect_anomaly(self.config.runtime.detect_anomaly)
        with detect_anomaly, self.compiler.active(), attention_for(fixed_lengths):  # also for a recomputed block
            with self.precision.autocast(fixed_lengths):
                summed_loss = module(batch.tokens, batch.targets, batch.positions, scale, sample)
            (summed_loss * scale).backward()
        self.objective.reset_auxiliaries(None)

    def _step(self, optimizer: Any, overflow: Tensor) -> None:
        """Step unless there is an overflow. Fused optimizers skip on the device, but on MPS only from torch 2.13."""
        if getattr(optimizer, "_step_supports_amp_scaling", False) and self.precision.device.type != "mps":
            optimizer.found_inf = overflow
            optimizer.step()
        elif not overflow.item():
            optimizer.step()


def with_noise(batch: Batch, fraction: float, vocab_size: int, seed: int, step: int) -> Batch:
    """Replace this fraction of the inputs by random tokens, against memorisation."""
    if not fraction:
        return batch
    random = np.random.RandomState([*divmod(seed, 2**32), step])  # numpy promises never to change its numbers
    is_replaced = torch.from_numpy(random.random_sample(batch.tokens.shape) < fraction)
    replacements = torch.from_numpy(random.randint(vocab_size, size=int(is_replaced.sum()), dtype=np.int64))
    return Batch(batch.tokens.masked_scatter(is_replaced, replacements), batch.targets, batch.positions)


def cut_rows(batch: Batch, cuts: int) -> Batch:
    """Cut each row into `cuts` shorter ones."""
    length = batch.tokens.size(1) // cuts
    positions = None if batch.positions is None else batch.positions.reshape(-1, length).minimum(torch.arange(length))
    return Batch(batch.tokens.reshape(-1, length), batch.targets.reshape(-1, length), positions)
