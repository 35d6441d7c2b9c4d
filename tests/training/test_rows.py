"""The speedrun's bigram table, which trains by rows."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from fixtures import assert_same_run, lively_model, needs_signals, settings_file
from forked import run_forked
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from config import get_config
from data import Batch
from examples.new_optimizer import Signum
from launch.memory import expected_memory
from model import Precision
from model.costs import count_costs
from model.speedrun.tables import choose_rows_per_token
from model.variants import build_skeleton
from training import Trainer

SPEEDRUN = {"model__variant": "speedrun", "model__bigram_rows_per_token": 8}


def random_batch(seed, masked=False):
    tokens, targets = torch.randint(11, 30, (2, 4, 32), generator=torch.Generator().manual_seed(seed))
    return Batch(tokens, targets, (torch.arange(32) % 13).repeat(4, 1) if masked else None)


@pytest.mark.parametrize(("micro_batch_size", "masked"), [(1, False), (3, True), (4, False)])
def test_the_rows_follow_a_dense_gradient_in_float64(configure, micro_batch_size, masked):
    config = configure(training__micro_batch_size=micro_batch_size, optimizer__max_grad_norm=0.1)
    trainer = Trainer(config, model=lively_model(variant="speedrun", bigram_rows_per_token=2))
    table, square, count = trainer.model.bigram_table.weight, torch.zeros(600, 1).double(), torch.zeros(600, 1)
    lr = trainer.config.optimizer.lr * trainer.config.optimizer.embedding_multiple
    for step in (1, 2, 3):
        batch, reference = random_batch(step, masked), copy.deepcopy(trainer.model).double()
        F.cross_entropy(reference(batch.tokens, batch.positions).mT, batch.targets).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        before, gradient = reference.bigram_table.weight.detach(), reference.bigram_table.weight.grad
        touched = gradient.any(dim=1, keepdim=True)
        square = torch.where(touched, 0.95 * square + 0.05 * gradient.square().mean(1, keepdim=True), square)
        count += touched
        expected = before - lr * (gradient / (square / (1 - 0.95**count)).sqrt()).nan_to_num()

        trainer.train_step.forward_backward(batch, step)
        assert trainer.train_step.update(1.0, 1.0)["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        torch.testing.assert_close(table.double(), expected, atol=1e-3, rtol=0)
        assert torch.equal((table != before).any(dim=1, keepdim=True), touched) and 50 < touched.sum() < 129


def test_a_steps_work_has_fixed_shapes_that_do_not_grow_with_the_table(configure):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            results = function(*arguments, **options or {})
            in_place = function.overloadpacket is torch.ops.aten.index_add_
            if not (function.is_view or in_place):
                tensors = [each for each in tree_leaves(results) if torch.is_tensor(each) and not each.is_sparse]
                shapes[-1] += [each.shape for each in tensors if each.is_floating_point()]
            return results

    shapes = []
    for rows in (1, 64):
        train_step = Trainer(configure(**SPEEDRUN | {"model__bigram_rows_per_token": rows})).train_step
        train_step.forward_backward(random_batch(0), 1)
        for seed in (1, 2):
            shapes.append([])
            with Shapes():
                train_step.forward_backward(random_batch(seed), 1)
                train_step.update(1.0, 1.0)
    assert shapes[0] and shapes == [shapes[0]] * 4


def test_a_skipped_fp16_step_moves_no_row(configure):
    changes = {"optimizer__table_decay_multiple": 1.0, "training__max_steps": 3, "runtime__cpu_precision": "fp16"}
    trainer = Trainer(configure(**SPEEDRUN, **changes))
    trainer.model.norm.weight.register_hook(lambda gradient: gradient + math.inf if trainer.step == 1 else gradient)
    (optimizer,) = trainer.train_step.row_optimizers
    states = [torch.cat((optimizer.weight.detach(), optimizer.moments), dim=1) for _ in trainer.steps()]
    assert torch.equal(states[0], states[1]) and not torch.equal(states[1], states[2])


def test_the_table_trains_and_resumes_beside_a_users_own_optimizer(configure):
    straight, broken = (configure(name, training__max_steps=4, **SPEEDRUN) for name in ("straight", "broken"))
    Trainer(straight, optimizer=Signum).fit()
    for stop_at in (2, None):
        (trainer := Trainer(broken, optimizer=Signum, stop_at=stop_at)).fit()
    assert_same_run(straight, broken)
    assert 100 < trainer.model.bigram_table.weight.any(dim=1).sum() <= 4 * 128


COUNTING_RANK = """
import sys, torch
from config import get_config
from training import Trainer
trainer = Trainer(get_config(sys.argv[1]))
with torch.profiler.profile(record_shapes=True) as profile:
    next(steps := trainer.steps())
sent = [event.shapes()[0] for event in profile.profiler.kineto_results.events() if event.name() == "gloo:all_reduce"]
table = trainer.model.bigram_table.weight
touched = int(table.any(dim=1).sum())
others = sum(parameter.numel() for parameter in trainer.model.parameters()) - table.numel()
assert [shape for shape in sent if len(shape) == 2] == [[touched, 32]] and touched <= 128, sent
assert sum(shape[0] for shape in sent if len(shape) == 1 and shape[0] > 10) == others, sent
steps.close()
"""


@needs_signals
def test_under_ddp_only_the_touched_rows_travel(configure, tmp_path):
    (tmp_path / "rank.py").write_text(COUNTING_RANK)
    run_forked(str(tmp_path / "rank.py"), settings_file(configure(**SPEEDRUN)), ranks=2)


def test_bigrams_that_share_a_row_get_nearly_orthogonal_vectors():
    table = lively_model(variant="speedrun", bigram_rows_per_token=1, d_model=256).bigram_table
    tokens = torch.cartesian_prod(torch.arange(60), torch.arange(60))
    sharing = tokens[table.rows_of(tokens, None)[:, 1] == 7]
    vectors = F.normalize(table(sharing, torch.arange(2)[None], None)[:, 1])
    assert len(sharing) > 5 and (vectors @ vectors.T).triu(1).abs().max() < 0.4


def test_the_size_follows_the_text_and_leaves_the_preset_room_on_a_16_gb_card():
    race, config = get_config("race").model, get_config("speedrun")
    assert [choose_rows_per_token(race, 4096, tokens, 10**10) for tokens in (10, 300_000, 10**7, None)] == [
        1,
        4,
        32,
        32,
    ]
    assert choose_rows_per_token(config.model, 30_000, 10**9, 80 * 10**9) == 32
    config.model.bigram_rows_per_token = choose_rows_per_token(config.model, 30_000, 10**9, 15 * 10**9)
    costs = count_costs(build_skeleton(config.model, 30_000), 1024, torch.float16)
    needs = expected_memory(config, costs, Precision(torch.device("cuda"), "fp16"), 8, compiled=True)
    assert config.model.bigram_rows_per_token == 16 and sum(needs.values()) < 0.92 * 15e9
