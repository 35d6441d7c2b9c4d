"""Programs written against a release, and runs stored by one, keep working. tests/formats holds what releases wrote."""

import inspect
import json
import pkgutil
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from fixtures import ROOT, series
from forked import run_forked

from checkpoint import FORMAT_VERSION, find_checkpoint
from config import get_config
from config.section import Section
from data import BadRecord, Batch
from evaluation import evaluate_model
from examples.new_block import ParallelBlock
from examples.new_optimizer import Signum
from generation.conversations import Row, read_conversation
from model import GPT
from training import Trainer

FORMATS = ROOT / "tests/formats"
RELEASED = json.loads((FORMATS / "released-interface.json").read_text())


def test_public_names_keep_their_arguments():
    for name, arguments in RELEASED["names"].items():
        value = pkgutil.resolve_name(name)
        if arguments is None:
            continue
        parameters = inspect.signature(value).parameters.values()
        now = [each for each in parameters if each.name != "self" and each.kind < each.VAR_POSITIONAL]
        then = arguments.split()  # a question mark follows an optional one
        assert [each.name for each in now[: len(then)]] == [each.rstrip("?") for each in then], name
        required = {each.name for each in now if each.default is each.empty}
        assert required <= set(then), name


def test_settings_and_flags_stay():
    sections = {each.__name__: each for each in Section.__subclasses__()}
    for section, keys in RELEASED["settings"].items():
        assert set(keys.split()) <= sections[section].model_fields.keys()
    assert get_config({"data": {"train": "a", "shift_epochs": False}}, ["data.shift_epochs=true"]).data.train == "a"
    for script, flags in RELEASED["flags"].items():
        assert set(flags.split()) <= set(run_forked(script, "--help")[0].replace("]", " ").replace("[", " ").split())


def test_each_format_version_has_a_stored_run():
    assert all((FORMATS / f"version-{version}").exists() for version in range(1, FORMAT_VERSION + 1))


@pytest.fixture(params=sorted(path.name for path in FORMATS.glob("version-*")))
def stored_trainer(request, tmp_path, monkeypatch):
    """Makes trainers for a copy of a run that a release stopped after step 4 of 8."""
    shutil.copytree(FORMATS, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / request.param)
    own_code = {"model": partial(GPT, block=ParallelBlock), "optimizer": Signum} if "own-code" in request.param else {}
    return partial(Trainer, get_config("settings.json"), **own_code)


def test_a_stored_run_has_the_losses_of_its_release_on_the_batches_of_its_release(stored_trainer):
    batches = json.loads(Path("batches.json").read_text())

    def released(_, step):
        tensors = (None if values is None else torch.tensor(values) for values in batches[step - 5].values())
        return trainer.train_step.forward_backward(Batch(*tensors), step)

    for stop_at in (6, None):  # the first stores it in today's format
        trainer = stored_trainer(stop_at=stop_at)
        trainer.method.forward_backward = released
        trainer.fit()
    expected = json.loads(Path("losses.json").read_text())
    losses = [loss for _, loss in series(trainer.config)]
    exact = 5 if trainer.config.model.variant == "speedrun" else 8  # its bigram table now moves only the touched rows
    assert losses[:exact] == pytest.approx(expected[:exact], rel=2e-5) and losses == pytest.approx(expected, rel=0.05)


def test_a_stored_run_goes_on_with_its_recipe_from_its_place_in_the_data(stored_trainer):
    trainer = stored_trainer()
    results = trainer.fit()
    assert results.keys() >= set(RELEASED["metrics"]) and results["step"] == 8
    assert len(trainer.plan.length.stages) == 1 and not trainer.config.training.softmax_sample
    epochs = [value for _, value in series(trainer.config, "data/epochs")]
    assert epochs[4] - epochs[3] == pytest.approx(epochs[3] - epochs[2], rel=0.25)


def test_a_stored_run_still_reads_rows_with_a_field_that_it_never_used():
    row = {"question": "Why?", "answer": "So.", "note": "This sentence is no part of the chat at all."}
    stored = find_checkpoint(FORMATS / "version-3/run").config.data
    assert [turn.content for turn in read_conversation(Row(row, stored))] == ["Why?", "So."]
    with pytest.raises(BadRecord, match="note"):
        read_conversation(Row(row, get_config("demo").data))


def test_a_stored_run_is_scored_on_its_held_out_text_after_its_data_has_grown(tmp_path, monkeypatch):
    shutil.copytree(FORMATS, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "version-3")
    before = evaluate_model("run")
    with open(get_config("settings.json").data.train, "a") as file:
        file.write('{"text": "One more document."}\n')
    assert evaluate_model("run") == before
