"""The loss scale, the stages' shapes, the search for a micro-batch, and the choice of attention kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from fixtures import assert_same_run, lively_model, saved_steps, series
from torch._dynamo.utils import counters

from config import RunError
from data import Batch
from training import Trainer, train_model
from training.step import cut_rows

FP16 = {"runtime__cpu_precision": "fp16", "model__n_layers": 1, "training__batch_size": 1}


def poison(trainer, when):
    parameter = trainer.model.blocks[0].attention.v_proj.weight
    parameter.register_hook(lambda gradient: gradient + math.inf if when(trainer.step + 1) else gradient)


def test_fp16_has_torchs_own_scaler_which_grows_and_resumes(configure):
    config, scales = configure(**FP16), []
    for stop_at in (5, None):
        trainer = Trainer(config, stop_at=stop_at)
        assert type(trainer.train_step.scaler) is torch.amp.GradScaler
        trainer.train_step.scaler.set_growth_interval(3)
        poison(trainer, lambda step: step in (1, 2, 3, 4, 9))
        scales += [math.log2(metrics["train/loss_scale"]) for metrics in trainer.steps()]
    assert scales == [16, 15, 14, 13, 12, 12, 12, 13, 13, 12, 12, 12]


def test_scattered_overflows_stop_the_run_with_a_checkpoint_that_goes_on_in_bf16(configure):
    changes = FP16 | {"training__max_steps": 60, "training__log_every": 50}
    trainer = Trainer(config := configure(**changes))
    poison(trainer, lambda step: step % 2 == 0)
    with pytest.raises(RunError, match="loss scale.*bf16"):
        trainer.fit()
    assert saved_steps(config)[-1] == 50 and series(config, "train/loss_scale")[-1] == (50, 1)  # and not 2**-8
    assert train_model(configure(**changes | {"runtime__cpu_precision": "bf16"}))["step"] == 60


def test_metrics_that_cannot_change_are_not_logged(configure):
    plain = train_model(configure("plain", training__max_steps=1))
    varying = train_model(configure(training__max_steps=1, optimizer__weight_decay_schedule="cosine", **FP16))
    assert varying.keys() - plain.keys() == {"train/loss_scale", "train/weight_decay"}


@pytest.mark.parametrize("micro_batch_size", [1, 3])
def test_a_short_stage_learns_from_the_same_tokens_in_shorter_rows(configure, micro_batch_size):
    tokens, targets = torch.randint(11, 300, (2, 4, 32), generator=torch.Generator().manual_seed(0))
    reference = lively_model().double()
    pieces = zip(tokens.split(8, dim=1), targets.split(8, dim=1), strict=True)
    (sum(F.cross_entropy(reference(x).mT, y) for x, y in pieces) / 4).backward()
    changes = {"training__stages": [{"start": 0, "seq_len": 8}], "training__micro_batch_size": micro_batch_size}
    trainer = Trainer(configure(**changes), model=lively_model())
    trainer.train_step.forward_backward(Batch(tokens, targets, None), step=1)
    for ours, theirs in zip(trainer.model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, atol=1e-5, rtol=1e-3)


def test_a_cut_starts_the_positions_again():
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1]])
    assert cut_rows(Batch(positions, positions, positions), 2).positions.tolist() == [[0, 1, 2, 3], [0, 1, 0, 1]]


def test_every_stage_is_compiled_before_the_first_step_and_never_again(configure, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend="eager"))
    stages = [{"start": 0, "seq_len": 8}, {"start": 0.3, "batch_size": 3}, {"start": 0.6}]
    config = configure(training__stages=stages, training__softmax_sample=64, runtime__compile=True)
    counters.clear()
    graphs = [counters["stats"]["unique_graphs"] for _ in Trainer(config).steps()]
    assert set(graphs) == {3 * 2 + 3}  # a block and the last norm for each shape; two sampled losses and a whole one


@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam], ids=["ours", "torch's"])
def test_the_search_sees_the_optimizers_state_and_leaves_no_trace(configure, optimizer):
    straight, config = configure("straight", training__micro_batch_size=2), configure()
    Trainer(straight, optimizer=optimizer).fit()
    trainer, steps = Trainer(config, optimizer=optimizer), []

    def run_out_beside_the_state(module, inputs, output):
        if len(output) > 2 and trainer.optimizer.state:
            raise torch.OutOfMemoryError

    trainer.model.norm.register_forward_hook(run_out_beside_the_state)
    trainer.optimizer.register_step_post_hook(lambda *_: steps.append(trainer.train_step.micro_batch_size))
    trainer.train_step.search_micro_batch_size()
    assert trainer.train_step.micro_batch_size == steps[-1] == 2
    trainer.fit()
    assert_same_run(straight, config)


def test_cudnn_attention_is_allowed_only_in_training_at_a_planned_length(configure):
    trainer, seen = Trainer(configure(training__max_steps=1, runtime__activation_checkpointing=True)), set()
    trainer.model.blocks[0].attention.register_forward_pre_hook(
        lambda module, inputs: seen.add((module.training, torch.backends.cuda.cudnn_sdp_enabled()))
    )
    trainer.fit()
    assert seen == {(True, True), (False, False)} and torch.backends.cuda.cudnn_sdp_enabled()
    for length, lengths_vary in ((20, False), (32, True)):
        seen.clear()
        trainer.model.lengths_vary, tokens = lengths_vary, torch.ones(3, length, dtype=torch.long)
        trainer.train_step.forward_backward(Batch(tokens, tokens, None), step=1)
        assert seen == {(True, False)}  # also when the block is computed again


def test_the_time_of_a_token_weighs_each_stage_by_its_tokens(configure, monkeypatch):
    stages = [{"start": 0, "seq_len": 8}, {"start": 0.25}]
    trainer, clock = Trainer(configure(training__stages=stages)), [0.0]

    def take_a_millisecond_for_each_key(module, inputs, output):
        clock[0] += output.size(0) * output.size(1) ** 2 / 1000

    trainer.model.norm.register_forward_hook(take_a_millisecond_for_each_key)
    monkeypatch.setattr("training.step.time.perf_counter", lambda: clock[0])
    assert trainer.train_step.time_steps(seconds=10) == pytest.approx((0.25 * 8 + 0.75 * 32) / 1000)
