"""The recipe for repeated data, part by part, and `RUN/best`."""

import json
from pathlib import Path

import pytest
import torch
from fixtures import assert_same_run, prose, series, settings_file, write_jsonl
from forked import run_forked

from checkpoint import find_checkpoint
from config import UserError, get_config
from data import Batch
from evaluation import evaluate_model
from interop import load_model
from launch import World, make_plan
from launch.speed import Card
from training import Trainer, train_model
from training.sharding import local_values
from training.step import with_noise

RECIPE = {"training__input_noise": 0.1, "training__average_share": 0.5, "optimizer__table_decay_multiple": 0.3}


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_noise_replaces_its_fraction_of_the_inputs_and_differs_by_seed_and_step():
    blank = Batch(torch.full((64, 256), -1), torch.ones(64, 256), None)
    noisy = with_noise(blank, 0.1, 50, seed=1, step=2)
    assert (noisy.tokens >= 0).float().mean() == pytest.approx(0.1, abs=0.01)
    assert noisy.tokens.unique().tolist() == list(range(-1, 50)) and (noisy.targets == 1).all()
    others = [with_noise(blank, 0.1, 50, seed, step).tokens for seed, step in ((1, 2), (1, 3), (2, 2))]
    assert [torch.equal(noisy.tokens, other) for other in others] == [True, False, False]


@pytest.mark.parametrize("variant", ["standard", "speedrun"])
def test_a_run_ends_on_the_mean_of_its_last_weights_and_is_scored_there(configure, variant):
    plain = Trainer(configure("plain", model__variant=variant))
    history = [weights_of(plain.model) for _ in plain.steps()]
    results = train_model(config := configure(training__average_share=0.25, model__variant=variant))
    torch.testing.assert_close(weights_of(load_model(config.run_dir)[0]), torch.stack(history[-3:]).mean(dim=0))
    assert evaluate_model(config.run_dir)["loss"] == pytest.approx(results["validation/loss"])


@pytest.mark.parametrize(("stop_at", "steps", "averaged"), [(8, 10, 2), (12, 14, 2), (12, 30, 15)])
def test_a_branch_averages_only_weights_of_its_own_last_steps(configure, stop_at, steps, averaged):
    parent = configure("parent", training__max_steps=20, training__average_share=0.5)
    Trainer(parent, stop_at=stop_at).fit()
    branch = {"training__resume_from": parent.run_dir, "training__max_steps": steps}
    plain = Trainer(configure("plain", training__average_share=0, **branch))
    history = [weights_of(plain.model) for _ in plain.steps()]
    config = configure(training__average_share=0.5, **branch)
    Trainer(config, stop_at=steps - 1).fit()
    train_model(config)
    torch.testing.assert_close(weights_of(load_model(config.run_dir)[0]), torch.stack(history[-averaged:]).mean(dim=0))


@pytest.mark.parametrize("variant", ["standard", "speedrun"])
def test_every_table_decays_at_its_multiple_of_the_blocks_rate(configure, variant):
    changes = {"optimizer__lr": 0.04, "optimizer__weight_decay": 2.0, "optimizer__table_decay_multiple": 0.25}
    trainer = Trainer(configure(model__variant=variant, **changes))
    tokens = torch.ones(1, 4, dtype=torch.long)
    trainer.train_step.forward_backward(Batch(tokens, tokens, None))
    for parameter in trainer.model.parameters():
        parameter.data.fill_(1.0)
        local_values(parameter.grad).zero_()
    trainer.train_step.update(1.0, 1.0)
    after = {name: parameter.mean().item() for name, parameter in trainer.model.named_parameters()}
    tables = [name for name in after if not name.startswith(("blocks", "norm", "pointer"))]
    assert [after[name] for name in tables] == pytest.approx([0.98] * (2 if variant == "standard" else 4))
    assert (after["blocks.0.feed_forward.up_proj.weight"], after["norm.weight"]) == pytest.approx((0.92, 1))


def test_the_recipe_resumes_exactly_and_does_not_depend_on_ranks(configure, tmp_path):
    changes = RECIPE | {"data__train": write_jsonl(tmp_path / "a.jsonl", prose(5))}
    straight, broken, sharded = (configure(name, **changes) for name in ("straight", "broken", "sharded"))
    assert train_model(straight)["data/epochs"] > 2
    for stop_at in (4, 9, None):
        Trainer(broken, stop_at=stop_at).fit()
    assert_same_run(straight, broken)
    Trainer(sharded, stop_at=8).fit()
    command = ("train.py", "--config", settings_file(sharded), "--set", "runtime.strategy=fsdp")
    run_forked(*command, "--stop-at", 10, ranks=2)
    train_model(sharded)
    for key in ("train/loss", "validation/loss"):
        assert dict(series(sharded, key)) == pytest.approx(dict(series(straight, key)), rel=2e-3)


def test_auto_spends_more_time_on_more_epochs_with_more_noise_until_that_would_not_help(base_settings, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", prose(2000))

    def plan(flops, *overrides):
        given = [f"data.train={data}", f"tokenizer.file={base_settings['tokenizer']['file']}", *overrides]
        config = get_config("auto", [*given, "training.max_minutes=1", f"run_dir={tmp_path / 'run'}"])
        made = make_plan(config, World(), write=False, card=Card(flops / 60 / 0.4e12, 16))
        return made.config, made.length.tokens / made.epoch_tokens

    (once, few), (often, many), (most, limit) = map(plan, (3e10, 5e12, 1e18))
    assert few < 2 < 4 < many < limit == pytest.approx(40, rel=0.01)
    assert 0 == once.training.input_noise < often.training.input_noise < most.training.input_noise
    assert (once.optimizer.weight_decay, once.training.average_share) == (0.1, 0)
    assert often.optimizer.weight_decay > 0.5
    own = plan(5e12, "training.input_noise=0", "optimizer.weight_decay=0.2")[0]
    assert (own.training.input_noise, own.optimizer.weight_decay, own.training.average_share) == (0, 0.2, 0.3)


def test_best_names_the_best_validation_and_the_newest_points_to_it(configure, tmp_path, capsys):
    changes = {"data__train": write_jsonl(tmp_path / "a.jsonl", ["The miller sleeps. " * 40]), "training__keep_last": 1}
    config = configure(training__max_steps=40, training__validate_every=4, **changes)
    train_model(config)
    step, loss = min(series(config, "validation/loss"), key=lambda row: row[1])
    best = Path(config.run_dir, "best")
    assert step < 40 and f"The best model is {best}: step {step}," in capsys.readouterr().err
    assert evaluate_model(best)["loss"] == pytest.approx(loss)
    assert evaluate_model(config.run_dir)["loss"] > loss
    tuned = Trainer(configure("tuned", training__init_from=best))
    assert torch.equal(weights_of(tuned.model), weights_of(load_model(best)[0]))


def test_best_counts_the_last_validation_and_only_scores_of_the_same_data(configure, tmp_path):
    config = configure(training__validate_every=4)
    Trainer(config, stop_at=2).fit()
    best = Path(config.run_dir, "best")
    with pytest.raises(UserError, match="has a validation score yet"):
        find_checkpoint(best)
    Trainer(config, stop_at=8).fit()
    assert find_checkpoint(best).step == 8
    harder = write_jsonl(tmp_path / "harder.jsonl", [json.dumps(list(range(200)))])
    train_model(configure(training__validate_every=4, data__validation=harder))
    losses = dict(series(config, "validation/loss"))
    assert losses[12] > losses[8] and find_checkpoint(best).step == 12
