import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fixtures import assert_same_run, lively_model, prose, saved_steps, series, tensorboard_steps, write_jsonl
from torch._dynamo.utils import counters

from config import RunError, UserError
from data import Batch
from evaluation import evaluate_model
from examples import early_stopping, new_block, new_optimizer
from interop import load_model
from model import IGNORED
from training import Callback, Trainer, train_model
from training.compiling import MEMORY_BUDGET
from training.logs import as_code


@pytest.mark.parametrize(
    "changes",
    [{}, {"optimizer__name": "adamw"}, {"model__tie_embeddings": True}, {"runtime__cpu_precision": "bf16"}],
    ids=str,
)
def test_a_run_learns(configure, changes):
    results = train_model(configure(training__max_steps=40, **changes))
    assert results["validation/loss"] < 0.6 * math.log(300) and results["train/tokens"] == 40 * 4 * 32


def test_the_run_folder_and_what_is_printed(configure, capsys):
    config = configure(training__log_every=5, training__validate_every=6, logging__loss_log=True, tokenizer__file=None)
    train_model(config)
    folder, printed = Path(config.run_dir), capsys.readouterr()
    assert {"config.json", "tokenizer.json", "metrics.jsonl", "tensorboard"} <= {path.name for path in folder.iterdir()}
    for tag in ("train/lr", "train/grad_norm", "speed/tokens_per_second", "speed/utilisation"):
        assert tensorboard_steps(config, tag) == [step for step, _ in series(config, tag)] == [1, 5, 6, 10, 12]
    assert (
        tensorboard_steps(config, "samples/1/text_summary") == tensorboard_steps(config, "validation/loss") == [6, 12]
    )
    assert json.loads((folder / "config.json").read_text())["optimizer"]["lr"] > 0
    assert json.loads((folder / "provenance.jsonl").read_text())["versions"]["torch"] == torch.__version__
    assert "trainable" in printed.err and "step 10/12" in printed.err and "\r" not in printed.err
    assert "bits per byte" in printed.out


def test_samples_cannot_leave_their_code_block():
    assert as_code("a\n```\n<b>\x1b[2J") == "````\na\n```\n<b>\\x1b[2J\n````"


@pytest.mark.parametrize("micro_batch_size", [1, 3, 4])
def test_every_token_weighs_the_same(configure, micro_batch_size):
    tokens = torch.randint(11, 300, (4, 32), generator=torch.Generator().manual_seed(0))
    targets = tokens.roll(-1, 1).masked_fill(torch.arange(32) >= torch.tensor([[1], [3], [30], [0]]), IGNORED)
    reference = lively_model().double()
    expected = F.cross_entropy(reference(tokens).flatten(0, 1), targets.flatten())
    expected.backward()
    config = configure(training__micro_batch_size=micro_batch_size, optimizer__max_grad_norm=None)
    trainer = Trainer(config, model=lively_model())
    losses = trainer.train_step.forward_backward(Batch(tokens, targets, None))
    assert losses["train/loss"].item() == pytest.approx(expected.item())
    for ours, theirs in zip(trainer.model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, atol=1e-5, rtol=1e-3)


def test_gradients_are_clipped(configure):
    trainer = Trainer(configure(optimizer__max_grad_norm=0.01))
    for metrics in trainer.steps():
        clipped = torch.nn.utils.get_total_norm([parameter.grad for parameter in trainer.model.parameters()])
        assert metrics["train/grad_norm"] > 0.1 and clipped == pytest.approx(0.01, rel=1e-3)


def test_validation_is_exact_and_evaluate_repeats_it(configure, tokenizer):
    trainer = Trainer(configure(model__dropout=0.5, training__label_smoothing=0.2))
    results = trainer.fit()
    assert trainer.method.validate()["validation/loss"] == results["validation/loss"] and trainer.model.training

    texts, model = prose(5, seed=1), load_model(trainer.config.run_dir)[0].double()
    ids = torch.tensor([token for text in texts for token in (0, *tokenizer.encode(text), 1)])
    rows = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    losses = torch.cat([F.cross_entropy(model(x[None])[0], y, reduction="none") for x, y in rows]).detach()
    size = len("".join(texts).encode())
    bits = losses[ids[1:] > 10].sum().item() / math.log(2) / size
    expected = {
        "loss": losses.mean().item(),
        "bits_per_byte": bits,
        "tokens": len(losses),
        "bytes": size,
        "documents": 5,
    }
    evaluated = evaluate_model(trainer.config.run_dir, [trainer.config.data.validation])
    for key, value in expected.items():
        assert results[f"validation/{key}"] == pytest.approx(value, rel=1e-5) == evaluated[key]


def test_named_and_capped_validation_sets(configure):
    sets = {"short": {"inline": "A heron"}, "long": {"inline": prose(9)}}
    results = train_model(configure(data__validation=sets, data__validation_max_bytes=100, training__max_steps=2))
    assert [results[f"validation/{name}bytes"] for name in ("short/", "long/", "")] == [7, 100, 107]


def test_masked_documents_score_as_they_do_alone(trained_run, tmp_path):
    texts = ["A heron", "My aunt paints", "Nobody"]

    def nats(texts):
        scored = evaluate_model(
            trained_run, [write_jsonl(tmp_path / "a.jsonl", texts)], overrides=["data.document_mask=true"]
        )
        return scored["loss"] * scored["tokens"]

    assert nats(texts) == pytest.approx(sum(nats([text]) for text in texts), rel=1e-5)


def test_epochs_end_where_the_data_does(configure, tokenizer):
    config = configure(training__num_epochs=2, training__keep_last=9)
    results = train_model(config)
    epoch = sum(len(tokenizer.encode(text)) + 2 for text in prose(60))
    assert results["train/tokens"] == 2 * (epoch - 1)
    assert results["step"] == results["total_steps"] == math.ceil(2 * (epoch - 1) / 128)
    assert math.ceil(epoch / 128) in saved_steps(config)
    assert results["train/lr"] < 0.1 * max(rate for _, rate in series(config, "train/lr"))


def poison(trainer, when):
    parameter = trainer.model.blocks[0].attention.v_proj.weight
    parameter.register_hook(lambda gradient: gradient + math.inf if when(trainer.step + 1) else gradient)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_one_infinite_gradient_is_one_skip(configure, precision, capsys):
    trainer = Trainer(configure(runtime__cpu_precision=precision, training__max_steps=5))
    poison(trainer, lambda step: step == 3)
    steps = [
        (dict(metrics), torch.nn.utils.parameters_to_vector(trainer.model.parameters())) for metrics in trainer.steps()
    ]
    assert [torch.equal(a[1], b[1]) for a, b in zip(steps, steps[1:], strict=False)] == [False, True, False, False]
    assert [metrics["train/skipped_steps"] for metrics, _ in steps] == [0, 0, 1, 1, 1]
    assert steps[3][0].get("train/loss_scale") == (32768 if precision == "fp16" else None)
    assert capsys.readouterr().err.count("non-finite") == 3  # in the progress lines of steps 3 to 5


def test_a_real_fp16_overflow_backs_off_and_then_follows_fp32(configure):
    trainer = Trainer(configure("overflow", runtime__cpu_precision="fp16", training__max_steps=30))
    trainer.train_step.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    results = trainer.fit()
    assert results["train/loss_scale"] == 2 ** (24 - results["train/skipped_steps"]) < 2**24
    assert results["train/loss"] < 0.7 * math.log(300)
    half, full = (train_model(configure(name, runtime__cpu_precision=name)) for name in ("fp16", "fp32"))
    assert half["validation/loss"] == pytest.approx(full["validation/loss"], rel=0.02)


def test_repeated_nans_stop_the_run_and_keep_the_last_good_checkpoint(configure):
    config = configure(training__max_steps=40, training__checkpoint_every=2, training__keep_last=1)
    trainer = Trainer(config)
    poison(trainer, lambda step: step > 4)
    with pytest.raises(RunError, match="10 steps in a row"):
        trainer.fit()
    assert saved_steps(config) == [4]


def test_anomaly_detection_names_the_operation(configure):
    trainer = Trainer(configure(runtime__detect_anomaly=True))
    trainer.model.norm.weight.data.fill_(math.nan)
    with pytest.raises(RuntimeError, match="Backward.*nan"), pytest.warns(UserWarning, match="Error detected"):
        trainer.fit()


def test_out_of_memory_names_the_setting(configure):
    trainer = Trainer(configure())
    trainer.model.norm.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match="training.micro_batch_size"):
        trainer.fit()


def test_compiled_training_is_three_graphs_and_follows_eager(configure, monkeypatch):
    monkeypatch.setitem(MEMORY_BUDGET, "cpu", MEMORY_BUDGET["cuda"])  # so that it recomputes what a GPU does
    changes = {"training__micro_batch_size": 3, "training__batch_size": 5, "training__validate_every": 4}
    eager = configure("eager", data__document_mask=True, **changes)
    compiled = configure("compiled", data__document_mask=True, runtime__compile=True, **changes)
    torch.compiler.reset()
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        results = train_model(compiled)
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]  # a block, the last norm, the loss
    assert results["speed/compile_seconds"] > 0
    assert results["validation/loss"] == pytest.approx(train_model(eager)["validation/loss"], rel=1e-3)


def test_auto_compiles_only_long_runs(configure):
    runs = [configure(runtime__compile="auto", training__max_steps=steps) for steps in (10, 10**7)]
    assert [Trainer(config).train_step.compiler.enabled for config in runs] == [False, True]


@pytest.mark.parametrize("changes", [{}, {"runtime__cpu_precision": "fp16", "model__variant": "speedrun"}], ids=str)
def test_nothing_is_read_from_the_device_between_log_steps(configure, monkeypatch, changes):
    trainer, reads = Trainer(configure(training__log_every=6, optimizer__schedule="constant", **changes)), set()

    class OnDevice(torch.Tensor):
        """Spreads from the loss to all that is computed from it, and notes each read by the host."""

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            if function.__name__ in ("item", "tolist", "__bool__", "__int__", "__float__"):
                reads.add(trainer.step)
            return super().__torch_function__(function, types, arguments, options)

    trainer.train_step._one = trainer.train_step._one.as_subclass(OnDevice)
    total_norm = torch.nn.utils.get_total_norm
    monkeypatch.setattr(torch.nn.utils, "get_total_norm", lambda tensors: total_norm(tensors).as_subclass(OnDevice))
    trainer.fit()
    assert reads == {1, 6, 12}


def test_leaving_the_steps_early_saves_and_can_go_on(configure):
    straight, broken = configure("straight"), configure("broken")
    train_model(straight)
    trainer = Trainer(broken)
    for metrics in trainer.steps():
        assert (metrics.total_steps, metrics.tokens) == (12, 128 * metrics.step) and metrics.memory_bytes > 0
        if metrics.step == 3:
            break
    assert saved_steps(broken) == [3]
    trainer.fit()
    assert_same_run(straight, broken)


def test_callbacks_hear_of_everything_and_keep_state(configure):
    class Recorder(Callback):
        def __init__(self):
            self.steps, self.validations, self.saves = [], [], []

        def on_step(self, trainer, metrics):
            self.steps.append(metrics.step)
            metrics["mine"] = len(self.steps)

        def on_validation(self, trainer, metrics):
            self.validations.append(metrics.step)

        def on_save(self, trainer, path):
            self.saves.append(json.loads((path / "manifest.json").read_text())["step"])

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    config = configure(training__validate_every=4, optimizer__schedule="constant")
    Trainer(config, [Recorder()], stop_at=5).fit()
    Trainer(config, [recorder := Recorder()]).fit()
    assert (recorder.steps, recorder.validations, recorder.saves) == (list(range(1, 13)), [8, 12], [8, 12])
    assert series(config, "mine")[-1] == (12, 12)


def test_a_users_own_model_optimizer_and_documents_resume(configure):
    def train(config, stop_at=None):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(300, 8), torch.nn.Linear(8, 300))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        results = Trainer(config, model=model, optimizer=optimizer, documents=iter(prose(9)), stop_at=stop_at).fit()
        assert optimizer.state[model[0].weight]["step"] == results["step"]
        return results

    straight, broken = configure("straight", data__train="unused"), configure("broken", data__train="unused")
    assert train(straight)["train/loss"] < 5.3
    train(broken, stop_at=5)
    train(broken)
    assert series(straight) == series(broken)


def test_the_examples(configure):
    config = configure("block")
    assert new_block.main(config)["train/loss"] < 5
    with pytest.raises(UserError, match="ParallelBlock"):  # the stock decoder would load it, and compute nonsense
        load_model(config.run_dir)
    assert new_optimizer.main(config := configure("optimizer", training__max_steps=30))["train/loss"] < 5.3
    assert max(lr for _, lr in series(config, "train/lr")) == 2e-3  # Signum's own, and not Muon's
    config = configure("stopping", training__max_steps=200, training__validate_every=5)
    assert early_stopping.main(config)["step"] == saved_steps(config)[-1] < 100


def test_layer_norms_and_the_profiler(configure):
    config = configure(logging__layer_norms=True, logging__profile_steps=[2, 3], training__max_steps=4)
    trainer = Trainer(config)
    heads = [trainer.model.head.weight.detach().clone() for _ in trainer.steps()]
    assert series(config, "update_norm/head.weight")[2][1] == pytest.approx((heads[2] - heads[1]).norm().item())
    assert tensorboard_steps(config, "grad_norm/blocks.1.attention.q_proj.weight") == [1, 2, 3, 4]
    events = json.loads(Path(config.run_dir, "profile.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "_WithGradients" for event in events) == 2
