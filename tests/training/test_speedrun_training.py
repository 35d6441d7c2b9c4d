"""The speedrun variant through the whole trainer, and out to transformers."""

import peft
import pytest
import torch
from fixtures import assert_same_run, series, settings_file
from forked import run_forked
from transformers import AutoModelForCausalLM

from config import UserError, get_config
from interop import export_model, load_model
from training import Trainer, train_model

SPEEDRUN = {"model__variant": "speedrun"}
TOKENS = torch.arange(20)[None]


@pytest.fixture(scope="module")
def speedrun_run(base_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speedrun") / "run"
    train_model(get_config(base_settings | {"run_dir": str(folder)}, ["model.variant=speedrun"]))
    return folder


def test_a_resume_is_exact_and_keeps_its_variant(configure):
    straight, broken = (configure(name, data__document_mask=True, **SPEEDRUN) for name in ("straight", "broken"))
    train_model(straight)
    Trainer(broken, stop_at=5).fit()
    with pytest.raises(UserError, match="model.variant"):
        Trainer(configure("broken", data__document_mask=True))
    train_model(broken)
    assert_same_run(straight, broken)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.02), ("bf16", 0.05)])
def test_half_precision_follows_fp32(configure, speedrun_run, precision, tolerance):
    config = configure(runtime__cpu_precision=precision, **SPEEDRUN)
    train_model(config)
    full = series(config.model_copy(update={"run_dir": str(speedrun_run)}))
    assert dict(series(config)) == pytest.approx(dict(full), rel=tolerance)


def test_a_run_moves_between_ddp_and_fsdp(configure):
    # With the ranks' micro-batches, the lone run adds up alike. Other rounding grows to 1% within these 12 steps.
    config, alone = (configure(name, training__micro_batch_size=2, **SPEEDRUN) for name in ("moved", "alone"))
    command = ("train.py", "--config", settings_file(config))
    run_forked(*command, "--stop-at", 4, ranks=2)
    run_forked(*command, "--stop-at", 9, "--set", "runtime.strategy=fsdp", ranks=2)
    train_model(config)
    train_model(alone)
    for key in ("train/loss", "train/grad_norm"):
        assert dict(series(config, key)) == pytest.approx(dict(series(alone, key)), rel=2e-3)


def test_it_is_exported_with_its_source_and_tuned_with_lora(configure, speedrun_run, tmp_path):
    base = export_model(speedrun_run, "transformers", tmp_path / "base")
    theirs = AutoModelForCausalLM.from_pretrained(base, trust_remote_code=True)
    before = load_model(speedrun_run)[0](TOKENS)
    torch.testing.assert_close(theirs(TOKENS).logits, before)

    config = configure(training__init_from=base, lora={"rank": 2}, optimizer__lr=0.02, tokenizer={})
    trainer = Trainer(config)
    trainer.fit()
    assert all("lora_" in name for name, each in trainer.model.named_parameters() if each.requires_grad)
    tuned = trainer.model.eval()(TOKENS)
    assert (tuned - before).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(theirs, export_model(config.run_dir, "peft", tmp_path / "adapter"))
    for logits in (adapted(TOKENS).logits, load_model(config.run_dir)[0](TOKENS)):
        torch.testing.assert_close(logits, tuned, atol=1e-4, rtol=0)

    with pytest.raises(UserError, match="stock"):
        export_model(speedrun_run, "gguf", tmp_path / "model.gguf")
