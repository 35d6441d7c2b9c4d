"""Tokens a second and peak memory, beside stock transformers and a plain loop, in interleaved rounds."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.peers import nanochat_commit
from benchmarks.setting import (
    ROOT,
    SHAPES,
    corpus_overrides,
    corpus_parser,
    hardware,
    result_of,
    start_module,
    table,
    with_spread,
)
from config import Config, UserError, get_config, given_settings
from launch import World, make_plan
from launch.execution import choose_run_precision
from launch.speed import measured_peak_flops

OURS, EAGER, COMPILED = "Firstlight", "transformers, eager", "transformers, compiled"
SPEEDRUN, NANOCHAT = "Firstlight, speedrun", "nanochat"
EARLIER = "Firstlight, earlier"
UNSTAGED = "Firstlight, full context and whole softmax"
CONTESTANTS = (OURS, SPEEDRUN, EAGER, COMPILED, "plain loop")
MORE_CONTESTANTS = (UNSTAGED, "Firstlight, eager", "transformers, compiled, our allocator settings")
Rounds = dict[str, list[dict[str, Any]]]


def write_tokenizer(config: Config, path: Path) -> None:
    """A small corpus may give too few entries. Unused ones fill it up, since the size decides the work."""
    settings: dict[str, Any] = given_settings(config) | {"run_dir": str(path.with_suffix(""))}
    settings["tokenizer"] = settings.get("tokenizer", {}) | {"file": None}
    tokenizer = make_plan(get_config(settings), World()).tokenizer
    tokenizer.backend.add_tokens(
        [f"<unused {index}>" for index in range(tokenizer.vocab_size, config.tokenizer.vocab_size)]
    )
    tokenizer.backend.save(str(path))


def contest(
    config: Config,
    names: Sequence[str],
    rounds: int,
    steps: int,
    nanochat: str | None = None,
    overrides: Mapping[str, list[str]] | None = None,
    earlier: str | None = None,
) -> Rounds:
    """Each contestant's reports: one of its first two steps, which include start-up, then one for each round.

    `nanochat` and `earlier` are the paths of checkouts, and `overrides` holds further settings for some of the `names`.
    """
    precision = choose_run_precision(config, None, World())[1]

    def ask(process: subprocess.Popen[str], count: int) -> Any:
        print(count, file=process.stdin, flush=True)
        return result_of(process)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_tokenizer(config, Path(folder, "tokenizer.json"))
        processes, reports = {}, {}
        for index, name in enumerate(names):
            own = ["model.variant=speedrun"] if name.startswith(SPEEDRUN) else []
            own += ["training.stages=[]", "training.softmax_sample=0"] if name == UNSTAGED else []
            if name != EARLIER and precision.device.type == "cpu":  # which keeps its own default
                own.append(f"runtime.cpu_precision={precision.name}")
            own += [f"run_dir={folder}/{index}", *(overrides or {}).get(name, [])]
            settings: dict[str, Any] = given_settings(get_config(given_settings(config), own))
            settings["tokenizer"]["file"] = f"{folder}/tokenizer.json"
            settings["training"] |= {
                "max_steps": 10_000,
                "max_tokens": None,
                "validate_every": 0,
                "checkpoint_every": 0,
            }
            compiles = name.startswith(OURS) and not name.endswith("eager")
            settings["runtime"]["compile"] = compiles and config.runtime.compile is not False
            arguments = (name, json.dumps(settings), nanochat or "")
            root = Path(earlier) if earlier and name == EARLIER else ROOT
            process = start_module("benchmarks.contestants", *arguments, root=root, stdin=subprocess.PIPE)
            processes[name] = stack.enter_context(process)
            stack.callback(process.kill)
            reports[name] = [ask(process, 2)]
        for _ in range(rounds):
            for name, process in processes.items():
                reports[name].append(ask(process, steps))
    return reports


def format_contest(config: Config, reports: Rounds) -> str:
    """The contestants' speeds, memory and start-up times as a table."""
    precision = choose_run_precision(config, None, World())[1]
    peak, rows = measured_peak_flops(precision), []
    first = OURS if OURS in reports else next(iter(reports))
    for name, (start, *rounds) in reports.items():
        ratios = [ours["speed"] / theirs["speed"] for ours, theirs in zip(reports[first][1:], rounds, strict=True)]
        rows.append(
            (
                name,
                f"{median(report['speed'] for report in rounds):,.0f}",
                "" if name == first else with_spread(ratios),
                f"{rounds[-1]['memory'] / 1e9:.2f} GB",
                f"{median(report['flops'] for report in rounds) / peak:.0%}",
                f"{start['seconds']:.0f} s",
            )
        )
    header = ("Trainer", "Tokens/s", f"{first}'s speed over it", "Peak memory", "MFU", "Start and compile")
    return f"{table(header, rows)}\n\n{precision.name}; measured peak {peak / 1e9:,.0f} GFLOP/s."


def main() -> None:
    """Read the command line, and run."""
    parser = corpus_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", choices=CONTESTANTS + MORE_CONTESTANTS, help="beside Firstlight")
    parser.add_argument("--nanochat", metavar="PATH", help="your own checkout of nanochat, as one more contestant")
    parser.add_argument("--earlier", metavar="PATH", help="a checkout of an earlier release, as one more contestant")
    arguments = parser.parse_args()
    try:
        peer = f", with nanochat at {nanochat_commit(arguments.nanochat)}" if arguments.nanochat else ""
    except UserError as error:
        parser.error(str(error))
    for shape in arguments.shape or SHAPES:
        config = get_config("race", SHAPES[shape] + corpus_overrides(arguments))
        names = CONTESTANTS + MORE_CONTESTANTS if shape == "race" else CONTESTANTS
        chosen = [OURS, *arguments.only] if arguments.only else list(names)
        if arguments.nanochat:
            chosen.append(NANOCHAT)
        if arguments.earlier:
            chosen.append(EARLIER)
        steps = 10 if shape == "race" else 1
        reports = contest(config, chosen, arguments.rounds, steps, arguments.nanochat, earlier=arguments.earlier)
        print(f"\nThe {shape} shape, on {hardware()}{peer}\n\n{format_contest(config, reports)}", flush=True)


if __name__ == "__main__":
    main()
