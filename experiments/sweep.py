"""A sweep from start to end: check the arms, tune them, train them and the baseline's other lengths, and report."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product

from config import Config, RunError, UserError, get_config, notice
from experiments.arms import Arm, baseline_of, parse_arm, parse_grid
from experiments.multiplier import lengths_around
from experiments.report import stored_settings, write_report
from experiments.revisions import freeze, freeze_revision, working_tree
from experiments.runs import Entry, Runner, has_setting
from model.self_check import supports_sampled_softmax
from model.variants import build_skeleton

TUNING_OFFSET = 1000  # from the seeds that judge to those that choose


def sweep(
    config: Config,
    varied: Sequence[str] = (),
    seeds: int = 3,
    rerun: bool = False,
    arms: Sequence[str | Arm] = (),
    jobs: int = 1,
    against: str | None = None,
    tune: Sequence[str] = (),
    tune_seeds: int = 1,
    verdict: bool = False,
    lengths: Sequence[float] = (),
) -> str:
    """Run a sweep, and return its report. The arguments are the flags of sweep.py, and the same call resumes."""
    runner = Runner(config, jobs, rerun)
    named = [parse_arm(arm) if isinstance(arm, str) else arm for arm in arms]
    named = named or [Arm("" if varied and not against else "working")]
    if against:
        revision = Arm(against, code=freeze_revision(against, runner.root, runner.base))
        code = freeze(*working_tree(), runner.root)
        named = [revision, *(replace(arm, code=code) for arm in named)]
    compared = []
    for arm, point in product(named, parse_grid(varied)):
        compared.append(Arm(" ".join((arm.name, *point)).strip(), arm.settings + point, arm.code))
    names = [arm.name for arm in compared]
    if len(set(names)) < max(len(names), 2 if verdict else 1):
        raise UserError("Each arm needs a name of its own, and --verdict needs a baseline and a change.")
    choices = parse_grid(tune)
    trials = [arm.adding(*choice) for arm in compared for choice in choices]
    configs = [_check(runner, trial, verdict) for trial in trials if not runner.problem_of(trial)]
    if verdict and any(map(_cannot_sample, configs)):  # or the verdict would mostly measure the sampled softmax
        compared = [_with_whole_softmax(runner, arm) for arm in compared]
    count = len(compared) * seeds + (len(trials) * tune_seeds if tune else 0)
    notice(f"The arms need {count} runs, {len(runner.shares)} at a time. Those that have finished are not repeated.")

    entries: dict[str, Entry] = {name: {"tuned": [], "tuning": {}, "lengths": []} for name in names}
    if tune:
        first = max(TUNING_OFFSET, seeds)
        compared = _tune(runner, compared, choices, range(first, first + tune_seeds), entries)
    for arm, figures in runner.train(compared, range(seeds)).items():
        entries[arm.name] = figures | {"baseline": baseline_of(arm.name, names)} | entries[arm.name]
    finished = [entry for entry in entries.values() if entry["scores"]]
    if not finished:
        raise RunError("\n".join(["Every run failed.", *dict.fromkeys(chain(*runner.failures.values()))]))
    for arm in compared:
        own = entries[arm.name]
        judged = [entry for entry in finished if entry["baseline"] == arm.name and entry is not own]
        if verdict and judged and own["scores"]:
            factors = lengths or lengths_around([entry["flops"] / own["flops"] for entry in judged])
            own["lengths"] = list(runner.train(_other_lengths(arm, own, factors), range(seeds)).values())
        own["failures"] = sorted(set(runner.failures[arm.name]))
    return write_report(entries, runner.root, verdict)


def _check(runner: Runner, arm: Arm, verdict: bool) -> Config:
    """Return an arm's settings, and refuse it if it cannot be compared."""
    keys = ["run_dir", *arm.keys]
    if len(set(keys)) < len(keys):
        raise UserError(f"{arm.name} would get {max(keys, key=keys.count)} twice. Keep one.")
    config = get_config(runner.base, arm.settings)
    if verdict and (config.training.max_minutes or config.training.resume_from or config.grpo):
        raise UserError("--verdict needs whole runs of fixed lengths, without max_minutes, resume_from or grpo.")
    if runner.fingerprint(arm)["validation"] != next(iter(runner.first_seen.values()))["validation"]:
        raise UserError(f"{arm.name} would be scored on different text. Name one data.validation for all arms.")
    return config


def _cannot_sample(config: Config) -> bool:
    """Return whether a run's loss or head rules out the sampled softmax that it would get by default."""
    is_default = config.from_scratch and config.training.softmax_sample is None
    return is_default and not supports_sampled_softmax(
        build_skeleton(config.model.resolved(), vocab_size=256), config.training
    )


def _with_whole_softmax(runner: Runner, arm: Arm) -> Arm:
    is_default = not runner.problem_of(arm) and get_config(runner.base, arm.settings).training.softmax_sample is None
    return arm.adding("training.softmax_sample=0") if is_default and has_setting(arm.code, "softmax_sample") else arm


def _tune(
    runner: Runner, arms: list[Arm], choices: list[tuple[str, ...]], offsets: range, entries: dict[str, Entry]
) -> list[Arm]:
    """Return each arm with its best choice, and record the trials in its entry. A failed trial ranks last."""
    trials = runner.train([arm.adding(*choice) for arm in arms for choice in choices], offsets)
    tuned = []
    for arm in arms:
        losses = dict.fromkeys(choices, math.inf)
        for choice in choices:
            trial = trials[arm.adding(*choice)]
            entries[arm.name]["tuning"][" ".join(choice)] = trial
            if not trial["failed"]:
                losses[choice] = -trial["reward"] if "reward" in trial else trial["bits_per_byte"]
        best = min(choices, key=losses.__getitem__)
        entries[arm.name]["tuned"] = list(best)
        tuned.append(arm.adding(*best))
    return tuned


def _other_lengths(baseline: Arm, own: Entry, factors: Sequence[float]) -> list[Arm]:
    """Return a baseline at these multiples of its own length."""
    settings = stored_settings(own)
    if settings["model.size"]:  # which would pick another batch for another length
        baseline = baseline.adding(f"training.batch_size={settings['training.batch_size']}")
    lengths = {max(1, round(factor * own["steps"])) for factor in factors} - {own["steps"]}
    return [baseline.adding(f"training.max_steps={steps}") for steps in sorted(lengths)]
