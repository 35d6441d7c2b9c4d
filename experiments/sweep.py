"""A sweep from start to end: check the arms, tune them, train them and the baseline's other lengths, and report."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import mean

from config import Config, RunError, UserError, get_config, given_settings, notice
from experiments.arms import Arm, Variant, baseline_of, check_arms, parse_arm, parse_variants
from experiments.jobs import share_machine
from experiments.multiplier import lengths_around
from experiments.report import write_report
from experiments.revisions import arms_against
from experiments.runs import Runner, identify_inputs
from experiments.verdict import Outcome, figures, stored_settings
from training.provenance import code_hash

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
    runner = Runner(config, share_machine(jobs, config.runtime.device), rerun)
    choices = parse_variants(tune, "--tune")
    variants = parse_variants(varied)
    named = [parse_arm(each) if isinstance(each, str) else each for each in arms]
    named = named or [Arm("" if varied and not against else "working")]
    compared = _grid([Arm(against), *named] if against else named, variants)
    valid = _check(runner, compared, choices, verdict)
    if against:
        settings = [given_settings(get_config(runner.base, arm.overrides)) for arm in valid if arm.label == against]
        compared = _grid(arms_against(against, named, runner.root, settings), variants)

    count = len(compared) * (seeds + (len(choices) * tune_seeds if tune else 0))
    notice(f"The arms need {count} runs, {len(runner.slots)} at a time. Those that have finished are not repeated.")
    outcomes = [Outcome(arm, baseline_of(arm, compared).name) for arm in compared]
    if tune:
        first = max(TUNING_OFFSET, seeds)
        _tune(runner, outcomes, choices, range(first, first + tune_seeds))
    tuned = {each.arm.adding(*each.choice): each for each in outcomes if each.choice or not tune}
    for arm, runs in runner.train(list(tuned), range(seeds)).items():
        tuned[arm].runs = runs
    finished = [each for each in outcomes if each.runs.results]
    if not finished:
        failures = dict.fromkeys(failure for each in outcomes for failure in each.failures)
        raise RunError("\n".join(("Every run failed.", *failures)))
    for baseline in finished if verdict else []:
        judged = [each for each in finished if each.baseline == baseline.arm.name and each is not baseline]
        if judged:
            _train_lengths(runner, baseline, judged, lengths, seeds)
    today = code_hash()
    from_other_code = [title for title, code in runner.codes.items() if code != today]
    return write_report(outcomes, runner, verdict, from_other_code)


def _grid(arms: Sequence[Arm], variants: Sequence[Variant]) -> list[Arm]:
    return [replace(arm, varied=variant) for arm in arms for variant in variants]


def _check(runner: Runner, arms: Sequence[Arm], choices: Sequence[Variant], verdict: bool) -> list[Arm]:
    """Refuse what cannot be compared, before anything trains. Returns the arms whose settings are valid."""
    check_arms(arms, choices, runner.base)
    if verdict and len(arms) < 2:
        raise UserError("--verdict needs a baseline and a change. Use --against, or --arm twice, or --vary.")
    configs = {}
    for arm in (arm.adding(*choice) for arm in arms for choice in choices):
        with suppress(UserError):  # it fails alone, and the report says why
            configs[arm] = runner.config(arm)
    if verdict and any(c.training.max_minutes or c.training.resume_from or c.grpo for c in configs.values()):
        raise UserError(
            "--verdict compares whole runs of fixed lengths, so it cannot take training.max_minutes, grpo or "
            "training.resume_from. Give the length in steps or tokens, and start from training.init_from if need be."
        )
    texts: dict[str, str] = {}
    for arm, config in configs.items():
        with suppress(UserError):
            inputs = identify_inputs(config)
            runner.shared_data = runner.shared_data or inputs["train"]
            texts.setdefault(f"{inputs['validation']} {bool(config.grpo)}", " ".join((arm.name, *arm.added)))
    if len(texts) > 1:
        raise UserError(
            f"{' and '.join(list(texts.values())[:2])} would be scored on different text, or only one by rewards, so "
            "they cannot be compared. Name one data.validation for all variants."
        )
    return list(configs)


def _tune(runner: Runner, outcomes: Sequence[Outcome], choices: Sequence[Variant], offsets: range) -> None:
    """Give each arm the choice with the best mean score. One that failed with any seed is never chosen."""
    runs = runner.train([each.arm.adding(*choice) for each in outcomes for choice in choices], offsets)
    for outcome in outcomes:
        outcome.tuning = {choice: runs[outcome.arm.adding(*choice)] for choice in choices}
        whole = {choice: each for choice, each in outcome.tuning.items() if not each.failures}
        losses = {choice: mean(each.scores) * (-1 if each.results[0].rewards else 1) for choice, each in whole.items()}
        outcome.choice = min(losses, key=losses.__getitem__, default=())


def _train_lengths(
    runner: Runner, baseline: Outcome, judged: Sequence[Outcome], factors: Sequence[float], seeds: int
) -> None:
    """Train the baseline at other lengths, which by default reach past the FLOPs of every arm that it judges."""
    own = figures(baseline.runs)
    factors = factors or lengths_around([figures(each.runs)["flops"] / own["flops"] for each in judged])
    lengths = sorted({max(1, round(factor * own["steps"])) for factor in factors} - {own["steps"]})
    arm = baseline.arm.adding(*baseline.choice)
    if runner.config(arm).model.size:  # which would pick another batch for another length
        arm = arm.adding(f"training.batch_size={stored_settings(baseline)['training']['batch_size']}")
    minutes = seeds * sum(lengths) * own["step_seconds"] / len(runner.slots) / 60
    notice(f"The other lengths of {arm.name} need {seeds * len(lengths)} runs, and train for {minutes:.1f} minutes.")
    runs = runner.train([arm.adding(f"training.max_steps={steps}") for steps in lengths], range(seeds))
    baseline.lengths = dict(zip(lengths, runs.values(), strict=True))
