import csv
import json
import math
import re
from pathlib import Path

import pytest
from fixtures import prose, saved_steps, series, write_jsonl
from matplotlib.image import imread
from scipy.stats import ttest_ind

from config import ModelConfig, RunError, UserError, get_config
from experiments.arms import baseline_of, parse_arm, parse_grid
from experiments.child import construct_and_record
from experiments.jobs import Result
from experiments.report import plot_curves
from experiments.scaling import fit_ladder
from experiments.sweep import sweep
from experiments.verdict import compare, judge, warnings_about
from interop import load_model
from training import Trainer, provenance, train_model


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The folders of the runs that were started. They run in this process, and test_jobs.py has real processes."""
    folders = []

    def run_job(settings, *_):
        folders.append(settings.with_suffix(""))
        try:
            train_model(get_config(settings))
        except UserError as error:
            raise RunError(error) from None

    monkeypatch.setattr("experiments.jobs.run_job", run_job)
    monkeypatch.setattr(Trainer, "__init__", construct_and_record)
    return folders


def arms_of(config):
    return json.loads(Path(config.run_dir, "results.json").read_text())["arms"]


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def score(config):
    return series(config, "validation/bits_per_byte")[-1][1]


def test_a_sweep_resumes_and_goes_on_past_a_failure(configure, capsys, started, monkeypatch):
    config = configure(training__max_steps=4)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Every run failed"):
        patch.setattr("experiments.jobs.run_job", lambda file, *_: Trainer(get_config(file), stop_at=2).fit())
        sweep(config, ["model.kv_head=1"], 1)
    table = sweep(config, ["model.kv_head=1,3,4"], 2)
    rows, errors = cells(table.split("\n\n")[0]), capsys.readouterr().err
    assert [row[:2] for row in rows] == [
        ["model.kv_head=1", "2"],
        ["model.kv_head=3", "0, 2 failed"],
        ["model.kv_head=4", "2"],
    ]
    one, _, four = ([score(configure(folder)) for folder in arm["run_dirs"]] for arm in arms_of(config).values())
    assert float(rows[0][2]) == pytest.approx(sum(one) / 2, abs=1e-4)
    assert float(rows[2][5]) == pytest.approx((sum(four) - sum(one)) / 2, abs=1e-4)
    assert rows[2][6] == ("yes" if ttest_ind(one, four, equal_var=False).pvalue < 0.05 else "no")
    assert "Resuming from step 2" in errors and saved_steps(configure(started[0]))[-1] == 4
    assert Path(config.run_dir, "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(Path(config.run_dir, "hparams").rglob("events*"))) >= 4
    assert list(Path(config.run_dir).rglob("cache")) == [Path(config.run_dir, "cache")]
    started.clear()
    assert sweep(config, ["model.kv_head=1,3,4"], 2) == table and "must be a multiple of model.kv_head (3)" in table
    assert all("kv_head=3" in str(folder) for folder in started)


@pytest.mark.parametrize("changed", ["code", "train", "validation", "weights", "settings"])
def test_a_run_is_never_reused_once_what_it_depends_on_has_changed(configure, started, tmp_path, monkeypatch, changed):
    changes = {"training__max_steps": 1}
    if changed in ("train", "validation"):
        changes[f"data__{changed}"] = write_jsonl(tmp_path / "a.jsonl", prose(20, seed=2))
    if changed == "weights":
        Trainer(configure("base"), stop_at=1).fit()
        changes["training__init_from"] = tmp_path / "base"
    sweep(configure(**changes), arms=["a"], seeds=1)
    before = series(configure(started[0]), "validation/loss")

    if changed == "code":
        monkeypatch.setattr(provenance, "NOT_TRAINING_CODE", ("model", "tests"))  # another hash, as an edit gives
    if changed == "weights":
        Trainer(configure("base"), stop_at=8).fit()
    if changed == "settings":
        changes["optimizer__lr"] = 0.001
    write_jsonl(tmp_path / "a.jsonl", prose(20, seed=3))
    sweep(configure(**changes), arms=["a", "b"], seeds=1, rerun=True)
    a, b = arms_of(configure()).values()
    assert len(set(started)) == 3 and a["scores"] == b["scores"]
    kept = tmp_path / "run/superseded/1" / started[0].relative_to(tmp_path / "run")
    assert series(configure(kept), "validation/loss") == before


def test_a_change_in_the_course_of_a_sweep_stops_it(configure, monkeypatch):
    def train_and_edit(settings, *_):
        train_model(get_config(settings))
        monkeypatch.setattr(provenance, "NOT_TRAINING_CODE", ("model", "tests"))

    monkeypatch.setattr("experiments.jobs.run_job", train_and_edit)
    with pytest.raises(UserError, match="changed during the sweep"):
        sweep(configure(training__max_steps=1), arms=["a", "b"], seeds=1)


def test_a_sweep_over_grpo_gives_a_table_of_rewards(configure, trained_run, tmp_path, monkeypatch):
    from finetuning.grpo.rewards import REWARDS

    monkeypatch.setitem(REWARDS, "length", lambda row, reply: len(reply))
    rows = [{"question": question, "answer": "green"} for question in prose(6, sentences=(1, 1))]
    data = {"data__train": write_jsonl(tmp_path / "rows.jsonl", rows), "data__validation": None}
    data["training__init_from"] = trained_run
    config = configure(grpo={"reward": "length", "group_size": 2}, training__max_steps=1, model__seq_len=64, **data)
    report = sweep(config, ["grpo.group_size=2,3"], 1, tune=["lr=0.001,0.3"])
    assert "| reward " in report and "failed" not in report
    for row, arm in zip(cells(report.split("\n\n")[0]), arms_of(config).values(), strict=True):
        assert float(row[2]) == pytest.approx(series(configure(arm["run_dirs"][0]), "validation/reward")[-1][1], 1e-3)
        assert arm["tuning"][arm["tuned"][0]]["reward"] == max(each["reward"] for each in arm["tuning"].values())


def test_variants_are_scored_on_one_text(configure, tmp_path):
    files = ",".join(write_jsonl(tmp_path / f"{seed}.jsonl", prose(20, seed)) for seed in (2, 3))
    with pytest.raises(UserError, match="different text.*data.validation"):
        sweep(configure(data__validation=None), [f"data.train={files}"], 1)
    assert not (tmp_path / "run").exists()
    sweep(configure(training__max_steps=2), [f"data.train={files}"], 1)
    sizes = [series(configure(run.parent), "validation/bytes")[-1][1] for run in tmp_path.rglob("metrics.jsonl")]
    assert sizes == [len("".join(prose(5, seed=1)).encode())] * 2


def test_variants_and_noise():
    assert parse_grid(["a=[1,2],[3,4]", "b=x,y"])[1] == ("a=[1, 2]", "b=y")
    # With these equal spreads, t is the difference over 0.816, and the limit for 4 degrees of freedom is 2.78.
    base = made_up("base", [0, 1, 2])
    entries = [compare(made_up("arm", [shift, shift + 1, shift + 2]), base) for shift in (2.2, 2.3)]
    assert [entry["beyond_noise"] for entry in entries] == [False, True]
    assert compare(made_up("arm", [1]), base)["beyond_noise"] is None


def test_a_verdict_with_tuning(configure, started, capsys):
    config = configure(training__max_steps=6)
    arms = ["base", "twice training.max_steps=12", "broken optimizer.name=none"]
    report = sweep(config, seeds=2, arms=arms, tune=["lr=0.0001,0.02"], verdict=True, lengths=[2, 4])
    results = json.loads(Path(config.run_dir, "results.json").read_text())["arms"]
    base, twice, broken = results.values()

    assert "need 12 runs" in capsys.readouterr().err
    assert len(started) == 12 + 4
    tried = {rate: score(configure(base["tuning"][f"lr={rate}"]["run_dirs"][0])) for rate in (0.0001, 0.02)}
    assert base["tuned"] == [f"lr={min(tried, key=tried.get)}"] and "at the edge of its grid" in report
    assert (base["tuning"]["lr=0.02"]["seeds"], base["seeds"], twice["seeds"]) == ([1023], [23, 24], [23, 24])

    # The arm is one of the baseline's own lengths, so it pays exactly for what it gains.
    assert [twice["compute_multiplier"][key] for key in ("value", "low", "high")] == pytest.approx([1] * 3, abs=1e-3)
    assert "For twice, no difference can be seen" in report and "broken gets no verdict" in report
    assert broken["compute_multiplier"]["value"] is None
    longest = configure(base["lengths"][-1]["run_dirs"][0])
    rates = dict(series(longest, "train/lr"))
    assert max(rates) == 24 and rates[6] == max(rates.values()) > 5 * rates[24]  # a whole schedule of its own

    model = load_model(twice["run_dirs"][0])[0]
    assert twice["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    matrices = sum(each.numel() for name, each in model.named_parameters() if each.ndim == 2 and "embed" not in name)
    assert twice["tokens"] == 12 * 4 * 32
    assert twice["flops"] == pytest.approx(twice["tokens"] * (6 * matrices + 12 * 2 * 32 * 32), rel=0.05)
    costs = [f"{twice['flops_per_token']:,.0f}", f"{twice['step_seconds']:.3g}"]
    assert cells(report.split("\n\n")[0])[1][5:7] == costs and "FLOPs a token | seconds a step" in report
    rows = list(csv.DictReader(Path(config.run_dir, "results.csv").read_text().splitlines()))
    assert [row["arm"] for row in rows] == ["base", "twice", "broken"]
    assert float(rows[1]["seconds"]) == twice["seconds"] and float(rows[1]["compute_multiplier.value"]) == 1


def test_an_arm_that_cannot_sample_the_softmax_is_not_charged_for_it(configure, started, monkeypatch):
    monkeypatch.setattr("launch.recipe.LEAST_SAMPLED_VOCABULARY", 0)
    config = configure(training__max_steps=4)
    arms = ["base", "z training.z_loss=0.0001", "sampled training.softmax_sample=32"]
    report = sweep(config, seeds=1, arms=arms, verdict=True, lengths=[2])
    assert len(started) == 3 + 1 and "Only some arms use the sampled softmax" in report
    base, z, sampled = arms_of(config).values()
    assert base["flops_per_token"] == z["flops_per_token"] == base["lengths"][0]["flops_per_token"]
    assert base["settings"] == ["training.softmax_sample=0"] and sampled["flops"] < base["flops"]


def test_a_verdict_counts_each_stage_as_it_is(configure):
    config = configure(training__max_steps=4)
    sweep(config, seeds=1, arms=["base", 'short training.stages=[{"start": 0, "seq_len": 8}, {"start": 0.5}]'])
    base, short = arms_of(config).values()
    saved = 12 * 2 * 32 * (32 - 8) / 2  # the shorter attention of two layers, for half of the tokens
    assert base["flops_per_token"] - short["flops_per_token"] == saved
    assert short["flops"] == pytest.approx(series(configure(short["run_dirs"][0]), "train/flops")[-1][1])


def made_up(name, scores, tokens=100, failed=0, epochs=0.5):
    costs = {"parameters": 1, "tokens": tokens, "flops": 6 * tokens, "step_seconds": 1.0, "epochs": epochs}
    runs = {
        "scores": scores,
        "bits_per_byte": scores[0],
        "failed": failed,
        "lengths": [],
        "validation_bytes": 9,
        "tuned": [],
    }
    return {"arm": name} | costs | runs


def test_no_verdict_rests_on_a_rising_loss_or_on_the_seeds_that_survived():
    base, arm = made_up("base", [2.0, 2.01, 2.03]), made_up("arm", [1.9, 1.92, 1.93])
    base["lengths"] = [made_up("", [2.3, 2.32, 2.31], 50), made_up("", [2.1, 2.2, 2.1], 200)]
    found = judge(arm, base, 1)["compute_multiplier"]
    assert (found["value"], found["low"], found["high"]) == (None, 1, None)
    base["lengths"] = base["lengths"][1:]
    assert "no verdict" in judge(arm, base, 1)["verdict"]
    base["lengths"] = [made_up("", [1.8, 1.82, 1.81], 200, epochs=1.5)]
    assert 1 < judge(arm, base, 1)["compute_multiplier"]["value"] < 2
    assert "repeats data" in "".join(warnings_about(base, base))
    assert not list(warnings_about(arm, base))
    assert "no verdict" in judge(made_up("arm", [1.9, 1.92], failed=1), base, 1)["verdict"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"arms": ["base", "wide model.dff=8"]}, "unknown key model.dff"),
        ({"varied": ["model.kvhead=1,2"]}, "unknown key model.kvhead"),
        ({"arms": ["base"], "tune": ["optimizer.rate=1,2"]}, "unknown key optimizer.rate"),
        ({"arms": ["a", "a model.d_ff=8"]}, "a name of its own"),
        ({"arms": ["model.d_ff=8"]}, "one-word name"),
        ({"arms": ["a lr=0.1"], "tune": ["optimizer.lr=1,2"]}, "optimizer.lr twice"),
        ({"arms": ["a"], "verdict": True}, "needs a baseline and a change"),
        ({"arms": ["a", "b training.max_minutes=1"], "verdict": True}, "fixed lengths"),
        ({"varied": ["seed=1,2"]}, "Use --seeds"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(configure, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        sweep(configure(), **options)
    assert not (tmp_path / "run").exists()


def test_arms_and_their_baselines():
    assert parse_arm(' a model.leave_out=["x", "y"]  lr=1').settings == ('model.leave_out=["x", "y"]', "lr=1")
    grid = [" ".join(each) for each in parse_grid(["model.d_ff=1,2", "optimizer.lr=0.1,0.2"])]
    assert [grid.index(baseline_of(name, grid)) for name in grid] == [0, 1, 0, 1]
    assert baseline_of("lr=0.2", ["lr=0.1", "lr=0.2"]) == "lr=0.1"
    choices = parse_grid(["betas=[0.9,0.95]", "lr=0.2,0.1,0.4", "name=a,b"])
    tuning = dict.fromkeys(map(" ".join, choices))
    tuned = [made_up("a", [1.0]) | {"tuning": tuning, "tuned": choice} for choice in choices[::2]]
    edges = [[warning.split()[4] for warning in warnings_about(each, each)] for each in tuned]
    assert edges == [[], ["lr=0.1,"], ["lr=0.4,"]]


def test_long_names_leave_room_for_the_curves(tmp_path):
    runs = [Result([0, 1], [0.0, 1.0], [3.0, 2.0 + seed], {}) for seed in (0, 1)]
    plot_curves({"a.b=c " * 60: runs}, "bits_per_byte", tmp_path / "curves.png")
    red, _, blue, _ = imread(tmp_path / "curves.png").T
    is_band = (blue - red > 0.1) & (red > 0.7)  # pale blue
    assert is_band.mean() > 0.2


def test_a_ladder_with_a_second_axis_predicts_the_next_size_for_each(configure):
    config = configure(training__tokens_per_parameter=0.05, training__batch_size=4)
    config.model = ModelConfig(seq_len=32)
    report = sweep(config, ["model.size=20K,40K", "model.qk_norm=true,false"], 1)
    sections = report.split("\n\n")
    assert "| model.d_model " in sections[1] and "| parameters | FLOPs " in sections[0]
    for norm in ("true", "false"):
        (law,) = [each for each in sections if each.startswith(f"The ladder of model.qk_norm={norm} ")]
        arms = [arms_of(config)[f"model.size={size} model.qk_norm={norm}"] for size in ("20K", "40K")]
        first, second = (score(configure(arm["run_dirs"][0])) for arm in arms)
        flops, third = map(float, re.search(r"size=80000 and (\S+) FLOPs.*predicts (\S+)\.", law).groups())
        exponent = math.log(second / first) / math.log(arms[1]["flops"] / arms[0]["flops"])
        assert third == pytest.approx(second * (flops / arms[1]["flops"]) ** exponent, rel=0.005)
        assert flops / arms[1]["flops"] == pytest.approx(4, rel=0.25)  # twice the size, and twice the tokens
        assert Path(config.run_dir, f"scaling-model.qk_norm={norm}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("last, epochs, cause", [(1.8, 1.2, "repeats data"), (1.95, 0.5, "does not fall")])
def test_a_ladder_that_repeats_data_or_rises_predicts_nothing(tmp_path, last, epochs, cause):
    scores = {10_000: 2.2, 20_000: 1.9, 40_000: last}
    by_size = {size: made_up("", [bits], size, epochs=epochs * size / 40_000) for size, bits in scores.items()}
    report = fit_ladder(by_size, tmp_path / "scaling.png")
    assert cause in report and "predicts" not in report and not (tmp_path / "scaling.png").exists()
