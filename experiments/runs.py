"""A sweep's runs. Each one's folder is named by a hash of all that its result depends on, so none is ever stale."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from checkpoint.folder import checksum
from config import Config, RunError, UserError, get_config, given_settings, notice
from config.signals import StopSignals
from experiments.arms import Arm, key_of
from experiments.jobs import Result, Slot, run_one
from launch import World, addons
from launch.data import open_data
from launch.start import find_start
from training.provenance import ROOT, code_hash

MODEL_FILES = (".safetensors", ".json", ".jinja")


@dataclass
class Runs:
    """The results of one arm's seeds, with the settings of each, and the failures of the others."""

    results: list[Result] = field(default_factory=list)
    configs: list[Config] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def figures(self) -> dict[str, Any]:
        """Summarise the seeds. The score and the costs are the means of those that have finished, if any has."""
        scores = [result.scores[-1] for result in self.results]
        names = self.results[0].final if self.results else []
        return {name: mean(result.final[name] for result in self.results) for name in names} | {
            "seeds": [config.seed for config in self.configs],
            "failed": len(self.failures),
            "scores": scores,
            "spread": stdev(scores) if len(scores) > 1 else None,
            "run_dirs": [config.run_dir for config in self.configs],
        }


class Runner:
    """Trains arms in folders under the `run_dir` of `config`, as many at once as there are `slots`."""

    def __init__(self, config: Config, slots: Sequence[Slot], rerun: bool) -> None:
        self.root = Path(config.run_dir).expanduser()
        self.base = given_settings(config)
        self.base["logging"]["tensorboard_dir"] = None
        self.slots = slots
        self.superseded = self.root / f"superseded/{len(list(self.root.glob('superseded/*'))) + 1}" if rerun else None
        self.folders: set[Path] = set()  # in use
        self.inputs: dict[str, dict[str, Any]] = {}  # as they were first seen, by the settings that name them

    def identify(self, arm: Arm) -> dict[str, Any]:
        """Fingerprint an arm's code, data and starting weights. These may not change in the course of a sweep."""
        config = get_config(self.base, [*arm.overrides, f"run_dir={self.root / 'cache'}"])  # which holds no run
        config, start = find_start(config, World())
        weights = sorted(Path(start.base.name).iterdir()) if start.base else []
        splits = open_data(addons.prepare_settings(config), start, World(), documents=None, write=True)
        inputs = {
            "code": arm.code.name if arm.code else code_hash(),
            "train": [corpus["fingerprint"] for corpus in splits.state()],
            "validation": [*splits.validation_state().values(), bool(config.grpo)],
            "weights": [_checksum(file, file.stat().st_mtime_ns) for file in weights if file.suffix in MODEL_FILES],
        }
        names = repr((arm.code, config.data, config.training.init_from, config.training.resume_from, not config.grpo))
        if self.inputs.setdefault(names, inputs) != inputs:
            raise UserError(
                "The code, the data or the starting weights have changed during the sweep. The same command trains "
                "anew with today's. With --against, you can edit the code meanwhile."
            )
        return inputs

    def train(self, arms: Sequence[Arm], offsets: range) -> dict[Arm, Runs]:
        """Train each arm with the seeds that lie this far after its first. A failure is noted, and the others go on."""
        runs = {arm: Runs() for arm in arms}
        for arm in arms:
            try:
                get_config(self.base, arm.overrides)
            except UserError as error:
                runs[arm].failures = [f"{arm.name}: {error}"] * len(offsets)
        valid = [arm for arm in arms if not runs[arm].failures]
        signals = StopSignals()
        started = []
        running: dict[Future[Result], Slot] = {}
        free = list(self.slots)
        with signals.listening(), ThreadPoolExecutor(len(free)) as pool:
            for offset, arm in product(offsets, valid):  # in this order, a slow hour hits all arms alike
                if not free:
                    free = [running.pop(done) for done in wait(running, return_when=FIRST_COMPLETED).done]
                if signals.heard:
                    break
                config = self._config(arm, offset)
                future = pool.submit(run_one, config, arm.code or ROOT, free[-1], signals)
                running[future] = free.pop()
                started.append((arm, config, future))
                file = config.tokenizer.file or "hf:"
                while not (file.startswith("hf:") or Path(file).expanduser().exists() or future.done()):
                    wait([future], timeout=0.1)  # so that the first run trains the tokenizer for all
        if signals.heard:
            notice("The same command resumes the sweep.")
            raise KeyboardInterrupt
        for arm, config, future in started:
            try:
                runs[arm].results.append(future.result())
                runs[arm].configs.append(config)
            except RunError as error:
                runs[arm].failures.append(f"{' '.join((arm.name, *arm.added))}, seed {config.seed}: {error}")
        return runs

    def _config(self, arm: Arm, offset: int) -> Config:
        config = get_config(self.base, arm.overrides)
        code = arm.code or ROOT
        has_own = any(key_of(override).startswith("tokenizer") for override in arm.overrides)
        has_own |= any(override.startswith("data") for override in arm.varied)
        if not (has_own or config.tokenizer.file or config.training.init_from or config.training.resume_from):
            source = [checksum(file) for file in sorted(code.glob("tokenizer/*.py"))]
            first_data = next(iter(self.inputs.values()))["train"]
            name = f"tokenizer-{_hash(source, self.base['tokenizer'], first_data)}.json"
            config.tokenizer.file = str(self.root / name)
        settings: dict[str, Any] = given_settings(config) | {"run_dir": None, "seed": None, "logging": None}
        settings["tokenizer"]["file"] = Path(config.tokenizer.file or "").name  # so that a sweep's folder can be moved
        folder = self.root / f"{arm.folder}-{_hash(settings, self.identify(arm))}"
        self.folders.add(folder)
        for older in self.root.glob(f"{arm.folder}-{'[0-9a-f]' * 8}"):
            if self.superseded and older not in self.folders:
                self.superseded.mkdir(parents=True, exist_ok=True)
                older.rename(self.superseded / older.name)
        config.seed += offset
        config.run_dir = str(folder / f"seed-{config.seed}")
        if "cache_dir" in (code / "config/data.py").read_text("utf-8"):  # an older revision has no cache
            config.data.cache_dir = config.data.cache_dir or str(self.root / "cache")
        return config


@cache
def _checksum(file: Path, changed_at: int) -> str:
    return checksum(file)


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
