"""A sweep from start to end: check the arms, tune them, train them and the baseline's other lengths, and report."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from config import Config, RunError, UserError, get_config, notice
from config.settings import FIELDS
from experiments.arms import Arm, Variant, baseline_of, key_of, parse_arm, parse_variants
from experiments.jobs import share_machine
from experiments.multiplier import lengths_around
from experiments.report import write_report
from experiments.revisions import freeze, freeze_revision, working_tree
from experiments.runs import Runner
from experiments.verdict import Outcome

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
    choices = parse_variants(tune)
    named = [parse_arm(each) if isinstance(each, str) else each for each in arms]
    named = named or [Arm("" if varied and not against else "working")]
    if against:
        baseline = Arm(against, code=freeze_revision(against, runner.root, runner.base))
        code = freeze(*working_tree(), runner.root)
        named = [baseline, *(replace(arm, code=code) for arm in named)]
    compared = [replace(arm, varied=variant) for arm in named for variant in parse_variants(varied)]
    _check(runner, compared, choices, verdict)
    count = len(compared) * (seeds + (len(choices) * tune_seeds if tune else 0))
    notice(f"The arms need {count} runs, {len(runner.slots)} at a time. Those that have finished are not repeated.")

    outcomes = [Outcome(arm, baseline_of(arm, compared).name) for arm in compared]
    if tune:
        first = max(TUNING_OFFSET, seeds)
        _tune(runner, outcomes, choices, range(first, first + tune_seeds))
    tuned = {each.arm.adding(*each.choice): each for each in outcomes if each.choice or not tune}
    for arm, runs in runner.train(list(tuned), range(seeds)).items():
        tuned[arm].runs = runs
    if verdict:
        _sample_alike(runner, outcomes, seeds)
    finished = [each for each in outcomes if each.runs.results]
    if not finished:
        raise RunError("\n".join(["Every run failed.", *(failure for each in outcomes for failure in each.failures)]))
    for outcome in finished:
        judged = [each for each in finished if each.baseline == outcome.arm.name and each is not outcome]
        if verdict and judged:
            _train_lengths(runner, outcome, judged, lengths, seeds)
    return write_report(outcomes, runner.root, verdict)


def _check(runner: Runner, arms: Sequence[Arm], choices: Sequence[Variant], verdict: bool) -> None:
    """Refuse what cannot be compared, before anything trains."""
    if len({arm.name for arm in arms}) < max(len(arms), 2 if verdict else 1):
        raise UserError("Each arm needs a name of its own, and --verdict needs a baseline and a change.")
    for arm, choice in product(arms, choices):
        keys = ["run_dir", *map(key_of, arm.overrides + choice)]
        if len(set(keys)) < len(keys):
            raise UserError(f"{arm.name} would get {max(keys, key=keys.count)} twice. Keep one.")
        try:
            config = get_config(runner.base, arm.overrides + choice)
        except UserError:
            if all(key in FIELDS for key in keys):
                continue  # a value that does not fit fails only its own arm
            raise
        if verdict and (config.training.max_minutes or config.training.resume_from or config.grpo):
            raise UserError("--verdict needs whole runs of fixed lengths, without max_minutes, resume_from or grpo.")
        validation = runner.identify(arm.adding(*choice))["validation"]
        if validation != next(iter(runner.inputs.values()))["validation"]:
            raise UserError(f"{arm.name} would be scored on different text. Name one data.validation for all arms.")


def _tune(runner: Runner, outcomes: Sequence[Outcome], choices: Sequence[Variant], offsets: range) -> None:
    """Give each arm the choice with the best mean score. One that failed with any seed is never chosen."""
    runs = runner.train([each.arm.adding(*choice) for each in outcomes for choice in choices], offsets)
    for outcome in outcomes:
        outcome.tuning = {choice: runs[outcome.arm.adding(*choice)] for choice in choices}
        whole = {choice: each.figures() for choice, each in outcome.tuning.items() if not each.failures}
        losses = {
            choice: -each["reward"] if "reward" in each else each["bits_per_byte"] for choice, each in whole.items()
        }
        outcome.choice = min(losses, key=losses.__getitem__, default=())


def _sample_alike(runner: Runner, outcomes: Sequence[Outcome], seeds: int) -> None:
    """If an arm's loss or head rules out the default sampled softmax, train the others again without it too.

    Otherwise the verdict on that arm would mostly measure the cost of the whole vocabulary.
    """
    by_default = [
        each for each in outcomes if each.runs.configs and each.runs.configs[0].training.softmax_sample is None
    ]
    samples = [each.stored_settings().get("training.softmax_sample") for each in by_default]
    if 0 not in samples:
        return
    for outcome, sample in zip(by_default, samples, strict=True):
        if sample:
            outcome.arm = outcome.arm.adding("training.softmax_sample=0")
            arm = outcome.arm.adding(*outcome.choice)
            outcome.runs = runner.train([arm], range(seeds))[arm]


def _train_lengths(runner: Runner, base: Outcome, judged: list[Outcome], factors: Sequence[float], seeds: int) -> None:
    """Train a baseline at other lengths, which by default reach past the FLOPs of every arm that it judges."""
    own = base.runs.figures()
    factors = factors or lengths_around([each.runs.figures()["flops"] / own["flops"] for each in judged])
    lengths = sorted({max(1, round(factor * own["steps"])) for factor in factors} - {own["steps"]})
    arm = base.arm.adding(*base.choice)
    if base.runs.configs[0].model.size:  # which would pick another batch for another length
        arm = arm.adding(f"training.batch_size={base.stored_settings()['training.batch_size']}")
    runs = runner.train([arm.adding(f"training.max_steps={steps}") for steps in lengths], range(seeds))
    base.lengths = list(runs.values())
