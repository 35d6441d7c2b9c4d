"""Stored weights meet a model whose code has been edited."""

import shutil
from functools import partial

import pytest
import torch
from fixtures import ROOT, lively_model, series
from torch import nn

from checkpoint import probe
from config import UserError, get_config
from evaluation import evaluate_model
from examples.new_block import ParallelBlock
from interop import export_model, load_model, save_model, to_transformers
from model import GPT, attention, block, objective
from model.attention import Attention
from model.speedrun import gpt as speedrun
from training import Trainer, train_model

PROJECT, ATTEND, ATTENTION_INIT, ATTENTION = GPT.project, attention.attend, Attention.__init__, Attention.forward


def window(queries, keys, values, mask):
    index = torch.arange(keys.size(2))
    return ATTEND(queries, keys, values, (index[:, None] >= index) & (index[:, None] - index < 24))


EDITS = {
    "activation": (block.SwiGLU, "forward", lambda self, x: self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))),
    "soft cap": (GPT, "project", lambda self, hidden: 30 * torch.tanh(PROJECT(self, hidden) / 30)),
    "attention scale": (attention, "attend", lambda queries, *others: ATTEND(queries * 1.01, *others)),
    "window": (attention, "attend", window),
}


def add_gain(monkeypatch, start):
    def construct(self, config):
        ATTENTION_INIT(self, config)
        self.gain = nn.Parameter(torch.full((config.d_model,), start))

    monkeypatch.setattr(Attention, "__init__", construct)
    monkeypatch.setattr(Attention, "forward", lambda self, *inputs: ATTENTION(self, *inputs) * self.gain)


@pytest.fixture(scope="module")
def one_step(base_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_step") / "run"
    Trainer(get_config(base_settings | {"run_dir": str(folder)}), stop_at=1).fit()
    return folder


@pytest.fixture
def config(one_step, configure, tmp_path):
    """The settings of a run that has taken one step. So early, its blocks are still nearly the identity."""
    shutil.copytree(one_step, tmp_path / "run")
    return configure()


@pytest.mark.parametrize("edit", EDITS)
def test_every_way_to_load_refuses_and_can_insist(config, configure, monkeypatch, tmp_path, edit):
    monkeypatch.setattr(*EDITS[edit])
    uses = {
        "evaluate": lambda allow: evaluate_model(config.run_dir, allow_changed_model=allow),
        "resume": lambda allow: Trainer(configure(training__allow_changed_model=allow)),
        "init": lambda allow: Trainer(
            configure("a", training__init_from=config.run_dir, training__allow_changed_model=allow)
        ),
        "branch": lambda allow: Trainer(
            configure("b", training__resume_from=config.run_dir, training__allow_changed_model=allow)
        ),
    }
    for use in uses.values():
        with pytest.raises(UserError, match="differs from the code that trained it.*allow.changed.model"):
            use(False)
        if edit == "activation":  # insisting is the same for any edit
            use(True)
    with pytest.raises(UserError, match="--allow-changed-model"):
        export_model(config.run_dir, "transformers", tmp_path / "out")


@pytest.mark.parametrize("version", [2, 3])
def test_the_probes_of_older_formats_still_protect(monkeypatch, version):
    load_model(run := ROOT / f"tests/formats/version-{version}/run")
    monkeypatch.setattr(*EDITS["attention scale"])
    with pytest.raises(UserError, match="differs from the code that trained it"):
        load_model(run)


def test_an_edit_of_the_pointer_or_of_the_bigram_table_is_found(configure, monkeypatch):
    Trainer(config := configure(model__variant="speedrun"), stop_at=1).fit()
    for owner, name, edit in (
        (speedrun, "mix_logits", lambda logits, votes: logits.log_softmax(-1)),
        (speedrun.BigramTable, "forward", lambda *inputs, forward=speedrun.BigramTable.forward: -forward(*inputs)),
    ):
        with monkeypatch.context() as patch, pytest.raises(UserError, match="differs"):
            patch.setattr(owner, name, edit)
            load_model(config.run_dir)
    load_model(config.run_dir)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_is_not_stock(tokenizer, export, monkeypatch, tmp_path, edit):
    save_model(lively_model(), tokenizer, tmp_path / "stock")
    monkeypatch.setattr(*EDITS[edit])
    with pytest.raises(UserError, match="differs from the stock architecture"):
        load_model(tmp_path / "stock")
    with pytest.raises(UserError, match="cannot go into GGUF"):
        export(lively_model(), tmp_path / "m.gguf", "gguf")


def test_format_1_is_compared_with_the_stock_model(monkeypatch):
    monkeypatch.setattr(*EDITS["soft cap"])
    with pytest.raises(UserError, match="differs from the stock architecture"):
        load_model(ROOT / "tests/formats/version-1/run")


def test_an_edit_that_changes_no_result_is_no_obstacle(config, configure, monkeypatch, capsys):
    Trainer(straight := configure("straight"), stop_at=4).fit()
    monkeypatch.setattr(GPT, "project", lambda self, hidden: (hidden @ self.head_weight.T)[..., : self.vocab_size])
    Trainer(config, stop_at=4).fit()
    assert dict(series(config)) == pytest.approx(dict(series(straight)), rel=1e-4)
    assert "Loaded all but" not in capsys.readouterr().err


def test_a_new_parameter_loads_if_it_starts_without_effect(config, configure, monkeypatch, capsys):
    before = evaluate_model(config.run_dir)["loss"]
    add_gain(monkeypatch, 2.0)
    with pytest.raises(UserError, match="differs"):
        load_model(config.run_dir)
    add_gain(monkeypatch, 1.0)
    assert evaluate_model(config.run_dir)["loss"] == before and "attention.gain" in capsys.readouterr().err
    with pytest.raises(UserError, match="a parameter that this run did not have"):
        Trainer(config)
    assert Trainer(configure(training__allow_changed_model=True), stop_at=3).fit()["step"] == 3
    assert (load_model(config.run_dir)[0].blocks[0].attention.gain != 1).all()


def test_a_changed_loss_stops_a_resume_only(config, configure, monkeypatch):
    terms = objective.loss_terms
    monkeypatch.setattr(
        objective, "loss_terms", lambda logits, *rest: terms(logits, *rest) | {"z": 1e-4 * logits.logsumexp(1) ** 2}
    )
    with pytest.raises(UserError, match="training loss"):
        Trainer(config)
    assert Trainer(configure("branch", training__resume_from=config.run_dir)).step == 1


def test_a_block_class_must_be_given_again_on_a_resume(configure, tmp_path, monkeypatch):
    Trainer(config := configure(), model=partial(GPT, block=ParallelBlock), stop_at=2).fit()
    with pytest.raises(UserError, match="differs"):
        Trainer(config)
    shutil.copytree(ROOT / "tests/formats", tmp_path / "formats")
    monkeypatch.chdir(tmp_path / "formats/version-1-own-code")
    with pytest.raises(UserError, match="differs"):
        Trainer(get_config("settings.json"))


def test_an_export_that_would_give_other_logits_is_refused(configure, monkeypatch, tmp_path):
    monkeypatch.setattr(*EDITS["activation"])
    monkeypatch.setattr(to_transformers, "is_stock", lambda model: True)  # as if the first check had missed it
    train_model(config := configure(training__max_steps=6))
    with pytest.raises(UserError, match="logits differ"):
        export_model(config.run_dir, "transformers", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rounding_stays_far_below_the_tolerance_in_a_deep_model():
    model = lively_model(N=32, d_model=64, seq_len=128)
    probe.fill_with_noise(model, model.state_dict())
    single = probe.probe_logits(model, 128, 300)
    double = probe.probe_logits(model.double(), 128, 300)
    assert (single - double).abs().max() < 1e-4 * double.abs().max()
