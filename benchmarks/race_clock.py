"""The races in seconds. A run's own clock drifts with the machine's load, so tokens are converted to seconds at
speeds that were measured side by side, in interleaved rounds.
"""

from pathlib import Path
from statistics import mean, median

from benchmarks.setting import table, with_spread
from benchmarks.speed import EAGER, NANOCHAT, OURS, SPEEDRUN, contest, format_contest
from config import Config, get_config, given_settings
from experiments.comparison import Result
from model.costs import count_parameters
from model.variants import build_skeleton

ROUNDS, STEPS = 21, 8  # on a shared machine, the medians of 7 rounds differ by 15% from run to run
SHORTENED = "speedrun, shortened"
CONTESTANTS = {"standard": OURS, "speedrun": SPEEDRUN, "nanochat": NANOCHAT, "transformers": EAGER}
COLORS = {"standard": "C0", "speedrun": "C2", SHORTENED: "C2", "nanochat": "C1", "transformers": "C7"}
Races = dict[str, dict[str, list[Result]]]  # by length, then by trainer, then by seed
Speeds = dict[str, dict[str, list[float]]]  # by length, then by trainer, then by round


def report(config: Config, races: Races, batch_sizes: dict[str, int], nanochat: str | None, plot: Path) -> str:
    """Measure the speeds, write the plot, and return the tables. `batch_sizes` are those of the shortened runs."""
    names = [name for name in CONTESTANTS.values() if nanochat or name != NANOCHAT]
    shortened = dict.fromkeys(races, SPEEDRUN)
    overrides = {}
    for length, size in batch_sizes.items():
        if nanochat and size != config.training.batch_size:
            name = shortened[length] = f"{SPEEDRUN}, batch of {size}"
            overrides[name] = [f"training.batch_size={size}", f"training.micro_batch_size={size}"]
    reports = contest(config, [*names, *overrides], ROUNDS, STEPS, nanochat, overrides)

    speeds: Speeds = {}
    for length, race in races.items():
        contestants = CONTESTANTS | {SHORTENED: shortened[length]}
        speeds[length] = {name: [each["speed"] for each in reports[contestants[name]][1:]] for name in race}
    draw(races, speeds, plot)
    return f"{format_contest(config, reports)}\n\n{format_seconds(races, speeds)}\n\nThe plot is {plot}."


def costs(config: Config, changes: dict[str, list[str]]) -> dict[str, tuple[str, str, str]]:
    """For each set of overrides: the parameters, the peak memory, and the time of a step over the first set's."""
    overrides = {f"{SPEEDRUN}, {name}": change for name, change in changes.items()}
    reports = list(contest(config, list(overrides), ROUNDS, STEPS, overrides=overrides).values())
    cells = {}
    for (name, change), own in zip(changes.items(), reports, strict=True):
        model_config = get_config(given_settings(config), change).model
        parameters = count_parameters(build_skeleton(model_config, config.tokenizer.vocab_size))
        ratios = [first["speed"] / each["speed"] for first, each in zip(reports[0][1:], own[1:], strict=True)]
        cells[name] = (f"{parameters:,}", f"{own[-1]['memory'] / 1e9:.2f} GB", with_spread(ratios))
    return cells


def format_seconds(races: Races, speeds: Speeds) -> str:
    """Each run's training seconds, also as a fraction of nanochat's."""
    rows = []
    for length, race in races.items():
        seconds = {name: [race[name][0].tokens[-1] / speed for speed in speeds[length][name]] for name in race}
        for name, results in race.items():
            fraction = ""
            if "nanochat" in race and name != "nanochat":
                fraction = with_spread([a / b for a, b in zip(seconds[name], seconds["nanochat"], strict=True)])
            score = mean(result.bits_per_byte[-1] for result in results)
            rows.append((length, name, f"{score:.4f}", f"{median(seconds[name]):.0f}", fraction))
    return table(("Race", "Trainer", "Bits per byte", "Seconds", "Over nanochat's"), rows)


def draw(races: Races, speeds: Speeds, path: Path) -> None:
    """One panel for each race. A curve is that of the first seed."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(2 + 5 * len(races), 3.8), layout="constrained")
    for axes, (length, race) in zip(figure.subplots(1, len(races), squeeze=False)[0], races.items(), strict=True):
        for name, results in race.items():
            seconds = [tokens / median(speeds[length][name]) for tokens in results[0].tokens]
            line = "--" if name == SHORTENED else "-"
            axes.plot(seconds, results[0].bits_per_byte, line, color=COLORS[name], marker=".", label=name)
        if "nanochat" in race:
            axes.axhline(race["nanochat"][0].bits_per_byte[-1], color=COLORS["nanochat"], linestyle=":", linewidth=1)
        title = f"The {length} race: {race['standard'][0].tokens[-1] / 1e6:.2g}M tokens"
        axes.set(title=title, xlabel="seconds of training", ylabel="validation bits per byte", xlim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)
