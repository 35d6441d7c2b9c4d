"""The edits of docs/forking.md, applied to a copy of the code and run with the real commands."""

import compileall
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from fixtures import ROOT, needs_torchrun, series, settings_file
from forked import run_forked
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, dynamic_module_utils

from checkpoint import RunFolder
from config import UserError, get_config
from interop import load_model

# Besides the manual's edits: every kind of parameter and buffer, each with a value that only its constructor knows.
NEW_STATE = """
--- model/attention.py
         self.window = config.window
+        if config.window:
+            self.scalar = nn.Parameter(torch.tensor(1.5))
+            self.vector = nn.Parameter(torch.full((config.d_model,), 0.5))
+            self.matrix = nn.Parameter(torch.eye(config.d_model))
+            self.cube = nn.Parameter(torch.full((1, 1, config.d_model), 2.0))
+            self.unused = nn.Parameter(torch.full((3,), 7.0))
+            self.register_buffer("stored", torch.randn(config.d_model) * 0.1)
+            self.register_buffer("unstored", torch.linspace(1, 2, config.d_model), persistent=False)
--- model/attention.py
+        if self.window:
+            x = x @ self.matrix * self.scalar * self.vector * self.cube * self.unstored + self.stored
         queries, keys, values = apply_together(x, self.q_proj, self.k_proj, self.v_proj)
"""
SETTINGS = ["model.window=5", "model.experts=3", "model.hybrid=true", "model.predict_ahead=true"]
ALL_ON = [argument for setting in SETTINGS for argument in ("--set", setting)]


def apply_edits(folder, text):
    for name, hunk in re.findall(r"^--- (\S+)\n((?:[-+ ](?!-- ).*\n)+)", text, re.MULTILINE):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        source = (folder / name).read_text("utf-8") if old else ""
        assert source.count(old) == 1, f"docs/forking.md no longer fits {name}: {old}"
        (folder / name).write_text(source.replace(old, new), "utf-8")


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork")
    for path in ROOT.iterdir():
        if (path / "__init__.py").exists():
            shutil.copytree(path, folder / path.name)
        elif path.suffix in (".py", ".json"):
            shutil.copy(path, folder)
    apply_edits(folder, (ROOT / "docs/forking.md").read_text("utf-8") + NEW_STATE)
    compileall.compile_dir(folder, quiet=1)  # once, and not in each command
    return folder


def train(fork, config, *arguments, **options):
    return run_forked("train.py", "--config", settings_file(config), *ALL_ON, *arguments, cwd=fork, **options)[1]


@pytest.fixture(scope="module")
def straight(fork, base_settings, tmp_path_factory):
    """The settings of a finished run of the fork. Tests must not change it."""
    overrides = ["optimizer.name=rmsprop", "optimizer.lr=0.002", "training.max_steps=30", "training.validate_every=0"]
    folder = tmp_path_factory.mktemp("straight") / "run"
    train(fork, config := get_config(base_settings | {"run_dir": str(folder)}, overrides))
    return config


def test_the_worked_edits_train_resume_and_log_their_curves(fork, straight, tmp_path):
    broken = straight.model_copy(update={"run_dir": str(tmp_path / "broken")})
    train(fork, broken, "--stop-at", 4)
    assert "model.window: 5 in the run, 6 now" in train(fork, broken, "--set", "model.window=6", status=2)
    train(fork, broken)
    assert series(straight) == series(broken) and series(straight)[-1][1] < 4
    assert max(lr for _, lr in series(straight, "train/lr")) == 0.002
    assert series(straight, "train/confidence")[0][1] == pytest.approx(-0.1 * series(straight)[0][1], rel=0.01)
    second = dict(series(straight, "train/second_token"))
    assert second[1] == pytest.approx(0.3 * 0.9 * series(straight)[0][1], rel=0.05) and second[30] < 0.8 * second[1]
    assert 0.02 <= series(straight, "train/balance_loss")[0][1] < 0.03  # two layers, each at least 0.01
    assert 1 / 3 <= series(straight, "train/busiest_expert")[0][1] <= 1 / 2


@needs_torchrun
def test_new_parameters_and_buffers_start_as_constructed_on_any_strategy(fork, configure):
    changes = {"training__max_steps": 4, "training__micro_batch_size": 2}
    one, ddp, fsdp = (configure(name, **changes) for name in ("one", "ddp", "fsdp"))
    train(fork, one)
    train(fork, ddp, ranks=2)
    train(fork, fsdp, "--set", "runtime.strategy=fsdp", "--stop-at", 3, ranks=2)
    train(fork, fsdp)
    for key in ("train/loss", "train/grad_norm", "train/balance_loss"):
        for other in (ddp, fsdp):
            assert dict(series(other, key)) == pytest.approx(dict(series(one, key)), rel=1e-3)
    for config in (one, fsdp):
        weights = load_file(RunFolder(config.run_dir).checkpoint_path(4) / "model.safetensors")
        starts = {"scalar": 1.5, "vector": 0.5, "cube": 2.0, "matrix": torch.eye(32)}
        for name, start in starts.items():
            assert 0 < (weights[f"blocks.1.attention.{name}"] - start).abs().max() < 0.3
        assert weights["blocks.1.attention.unused"].tolist() == [7, 7, 7]


def test_a_forks_model_exports_with_its_source_and_older_runs_still_load(fork, straight, trained_run, tmp_path):
    script = f"""
import torch
from config import GenerationConfig, UserError
from interop import export_model, load_model
from fixtures import continue_ids
export_model({str(trained_run)!r}, "gguf", {str(tmp_path / "stock.gguf")!r})
try:
    export_model({straight.run_dir!r}, "gguf", {str(tmp_path / "fork.gguf")!r})
except UserError as error:
    print(error)
model, _ = load_model(export_model({straight.run_dir!r}, "transformers", {str(tmp_path / "out")!r}))
torch.testing.assert_close(model.state_dict(), load_model({straight.run_dir!r})[0].state_dict())
steps = continue_ids(model, [[0, 40, 41], [50]], GenerationConfig(temperature=0, max_new_tokens=9))
torch.save((model(torch.arange(20)[None]), torch.tensor(steps)), {str(tmp_path / "ours.pt")!r})
"""
    output, _ = run_forked("-c", script, cwd=fork)
    assert "cannot go into GGUF" in output
    assert json.loads((tmp_path / "out/config.json").read_text())["firstlight"]["window"] == 5

    # This process has the unedited model/, so the export can get the fork's only from its own files.
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    logits, continued = torch.load(tmp_path / "ours.pt")
    torch.testing.assert_close(model(torch.arange(20)[None]).logits, logits)
    ids, mask = torch.tensor([[0, 40, 41], [2, 2, 50]]), torch.tensor([[1, 1, 1], [0, 0, 1]])
    theirs = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=9, eos_token_id=None)
    assert torch.equal(theirs[:, 3:], continued)
    sources = {path.stem: path.read_text("utf-8") for path in (tmp_path / "out").glob("*.py")}
    assert not re.search(r"^\s*(from|import) (config|model)\b", "".join(sources.values()), re.MULTILINE)
    # transformers 4.57 and 5.0 copy only what this function finds in the first file.
    named = dynamic_module_utils.get_relative_imports(tmp_path / "out/modeling_firstlight.py")
    assert {*named, "modeling_firstlight"} == sources.keys()

    Path(tmp_path, "out/modeling_firstlight.py").write_text("raise SystemExit('this must never run')")
    with pytest.raises(UserError, match="experts"):
        load_model(tmp_path / "out")


# The checks that need the fork's own classes, in one process. Each number is worked out by hand.
RESEARCH = """
import sys, torch, transformers
from config import GenerationConfig, get_config
from interop import export_model, load_model
from model import build_model
from model.costs import count_costs
from fixtures import continue_ids
from model.self_check import check_model
from training import Trainer

def settings(*overrides):
    return get_config(sys.argv[2], list(overrides))

def flops(length, *overrides):
    return count_costs(build_model(settings(*overrides).model, 320), length).flops_per_token

assert flops(32, "model.predict_ahead=true") - flops(32) == 6 * 32 * (32 + 320) * 31 // 32
attention = 6 * 32 * (32 + 16 + 16 + 32) + 12 * 32 * 1024
recurrence = 6 * 32 * (96 + 4 + 32) + 12 * 32 * 64 + 12 * 32 * 8
assert abs(flops(1024, "model.hybrid=true") - flops(1024) - (recurrence - attention)) < 200  # the ends' states

config = settings("model.hybrid=true", "model.seq_len=160", "data.document_mask=true")
model = build_model(config.model, 300).eval()
assert check_model(model, config) == "causal over 160 tokens" and model.cache_is_exact
for parameter in model.parameters():
    parameter.data.normal_(float(parameter.ndim == 1), 0.3)
prompts = [list(range(70)), [5, 6]]
for ids, new in zip(prompts, continue_ids(model, prompts, GenerationConfig(temperature=0, max_new_tokens=8))):
    assert model(torch.tensor([ids + new]))[0, len(ids) - 1 : -1].argmax(-1).tolist() == new

config = settings("model.predict_ahead=true", "training.max_steps=3")
Trainer(config).fit()
export_model(config.run_dir, "gguf", config.run_dir + ".gguf")
theirs = transformers.AutoModelForCausalLM.from_pretrained(export_model(config.run_dir, "transformers", "ahead"))
assert type(theirs).__name__ == "Qwen3ForCausalLM"
tokens = torch.arange(20)[None]
torch.testing.assert_close(theirs(tokens).logits, load_model(config.run_dir)[0](tokens))
"""


def test_multi_token_prediction_and_the_hybrid_are_counted_checked_cached_and_exported(fork, configure):
    run_forked("-c", RESEARCH, settings_file(configure()), cwd=fork)


def test_the_window_is_refused_without_its_lower_bound(fork, configure, tmp_path):
    broken = shutil.copytree(fork, tmp_path / "broken", ignore=shutil.ignore_patterns("ahead"))
    source = broken / "model/attention.py"
    source.write_text(source.read_text().replace("(distance >= 0) & ", ""))
    errors = train(broken, configure(), status=2)
    assert "looks ahead" in errors and "in blocks.1.attention (Attention)" in errors
