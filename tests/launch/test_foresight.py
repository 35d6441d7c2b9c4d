"""What would fail later, or be ignored, is said at the start."""

import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from config import UserError, get_config
from examples.new_block import ParallelBlock
from experiments.dry_run import dry_run
from interop import export_model
from launch.summary import expected_disk
from model import GPT, block
from training import Callback, Trainer

GGUF = {"training__export_milestones": ["gguf"]}


def test_speedrun_with_a_gguf_milestone_is_refused_before_the_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("launch.plan.open_data", None)
    config = get_config("speedrun", ['training.export_milestones=["gguf"]', "runtime.device=cpu"])
    for start in (Trainer, lambda config: list(dry_run(config))):
        with pytest.raises(UserError, match="cannot go into GGUF.*not a stock"):
            start(config)
    assert not list(tmp_path.iterdir())


def test_any_milestone_that_cannot_be_exported_is_refused_at_the_start(configure, tokenizer, tmp_path, monkeypatch):
    transformers = {"training__export_milestones": ["transformers"]}
    with pytest.raises(UserError, match="cannot export ParallelBlock"):
        Trainer(configure(**transformers), model=partial(GPT, block=ParallelBlock))
    with pytest.raises(UserError, match="multiple of model.q_head"):
        Trainer(configure(**transformers, model__qk_norm=False, model__q_head=6, model__head_dim=8))
    backend = tokenizer.new_backend()
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.save(str(tmp_path / "lower.json"))
    with pytest.raises(UserError, match="split text differently"):
        Trainer(configure(**GGUF, tokenizer__file=tmp_path / "lower.json"))
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install gguf"):
        Trainer(configure(**GGUF))
    monkeypatch.setattr(block.SwiGLU, "forward", lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x)))
    with pytest.raises(UserError, match="not a stock"):
        Trainer(configure(**GGUF))


def test_added_tokens_are_refused_until_the_tables_have_grown(configure, trained_run, tmp_path):
    out = export_model(trained_run, "transformers", tmp_path / "out")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(grown := tmp_path / "grown")
    for start in ("training__init_from", "training__resume_from"):
        with pytest.raises(UserError, match="adds the token '<tool>'.*resize_token_embeddings"):
            Trainer(configure(**{start: trained_run}, tokenizer__file=grown / "tokenizer.json"))
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(grown)
    config = configure(training__init_from=grown, tokenizer__file=grown / "tokenizer.json")
    for step in (1, 2):
        assert (trainer := Trainer(config, stop_at=step)).fit()["step"] == step
    assert trainer.tokenizer.encode("<tool>") == [300] and trainer.model.vocab_size == 301


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_estimate_of_the_disk_is_what_a_run_writes(configure, optimizer):
    class Measure(Callback):
        sizes = ()

        def on_save(self, trainer, path):
            self.sizes += (sum(file.stat().st_size for file in path.glob("*.safetensors")),)

    every = {"training__checkpoint_every": 1, "training__keep_last": 2, "training__checkpoint_percent": 50}
    trainer = Trainer(config := configure(optimizer__name=optimizer, **every, **GGUF), [measure := Measure()])
    trainer.fit()
    checkpoints, exports = expected_disk(trainer.config, trainer.plan.costs, 12)
    kept = len(list(Path(config.run_dir, "checkpoints").iterdir()))
    assert checkpoints == pytest.approx((kept + 2) * measure.sizes[-1], rel=0.05)  # the best, and one being written
    assert exports == pytest.approx(sum(file.stat().st_size for file in Path(config.run_dir).rglob("*.gguf")), rel=0.1)


def test_a_run_and_a_dry_run_say_what_the_disk_must_hold_and_has_free(configure, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2_200_000_000))
    line = "up to 2.4 MB for checkpoints and exports, and 2,200.0 MB are free"
    assert line in "\n".join(dry_run(configure()))
    Trainer(configure(), stop_at=1).fit()
    assert line in capsys.readouterr().err
