"""A sweep's runs. Each one's folder is named by a hash of all that its result depends on, so none is ever stale."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from checkpoint.folder import checksum
from config import Config, RunError, UserError, get_config, given_settings, notice
from config.settings import FIELDS
from config.signals import StopSignals
from experiments.arms import Arm, as_file_name
from experiments.jobs import Result, Share, read_result, run_one, share_machine
from launch import World, addons
from launch.data import open_data
from launch.start import find_start
from training.provenance import ROOT, code_hash, git_state

Entry = dict[str, Any]  # an arm's figures, as results.json holds them


class Runner:
    """Trains arms in folders under the `run_dir` of `config`, up to `jobs` runs at once."""

    def __init__(self, config: Config, jobs: int, rerun: bool) -> None:
        self.root = Path(config.run_dir).expanduser()
        self.base = given_settings(config)
        self.base["logging"]["tensorboard_dir"] = None
        self.shares = share_machine(jobs, config.runtime.device)
        self.superseded = self.root / f"superseded/{len(list(self.root.glob('superseded/*'))) + 1}" if rerun else None
        self.folders: set[Path] = set()  # in use
        self.failures: dict[str, list[str]] = defaultdict(list)  # by the arm's name
        self.first_seen: dict[str, dict[str, Any]] = {}  # fingerprints, by the settings that name their files

    def fingerprint(self, arm: Arm) -> dict[str, Any]:
        """Fingerprint an arm's code, data and starting weights. These may not change in the course of a sweep."""
        config = get_config(self.base, [*arm.settings, f"run_dir={self.root / 'cache'}"])  # which holds no run
        config, start = find_start(config, World())
        splits = open_data(addons.prepare_settings(config), start, World(), documents=None, write=True)
        files = sorted(Path(start.base.name).iterdir()) if start.base else []
        files = [file for file in files if file.suffix in (".safetensors", ".json", ".jinja")]
        found = {
            "code": code_hash() if arm.code == ROOT else arm.code.name,
            "train": [corpus["fingerprint"] for corpus in splits.state()],
            "validation": [*splits.validation_state().values(), bool(config.grpo)],
            "weights": [_checksum(file, file.stat().st_mtime_ns) for file in files],
        }
        names = repr((arm.code, config.data, config.training.init_from, config.training.resume_from, not config.grpo))
        if self.first_seen.setdefault(names, found) != found:
            raise UserError("The code, the data or the starting weights changed during the sweep. Start it again.")
        return found

    def problem_of(self, arm: Arm) -> str | None:
        """Say why an arm's values do not fit together, which fails only that arm. An unknown key is refused."""
        try:
            get_config(self.base, arm.settings)
        except UserError as error:
            if not FIELDS.keys() >= set(arm.keys):
                raise
            return f"{arm.name}: {error}"
        return None

    def train(self, arms: Sequence[Arm], offsets: range) -> dict[Arm, Entry]:
        """Train each arm with the seeds that lie this far after its first. A failure is noted, and the others go on."""
        problems = {arm: self.problem_of(arm) for arm in arms}
        for arm, problem in problems.items():
            self.failures[arm.name] += [problem] if problem else []
        stop = StopSignals()
        started = []
        running: dict[Future[Result], Share] = {}
        free = list(self.shares)
        with stop.listening(), ThreadPoolExecutor(len(free)) as pool:
            for offset, arm in product(offsets, arms):  # in this order, a slow hour hits all arms alike
                if problems[arm]:
                    continue
                if not free:
                    free = [running.pop(done) for done in wait(running, return_when=FIRST_COMPLETED).done]
                if stop.heard:
                    break
                config = self._config(arm, offset)
                future = pool.submit(run_one, config, arm.code, free[-1], stop)
                running[future] = free.pop()
                started.append((arm, config, future))
                file = config.tokenizer.file or "hf:"
                while not (file.startswith("hf:") or Path(file).expanduser().exists() or future.done()):
                    wait([future], timeout=0.1)  # so that the first run trains the tokenizer for all
        if stop.heard:
            notice("The same command resumes the sweep.")
            raise KeyboardInterrupt
        finished: dict[Arm, list[Config]] = {arm: [] for arm in arms}
        for arm, config, future in started:
            try:
                future.result()
                finished[arm].append(config)
            except RunError as error:
                self.failures[arm.name].append(f"{config.run_dir}: {error}")
        return {arm: _summarise(arm, runs, len(offsets) - len(runs)) for arm, runs in finished.items()}

    def _config(self, arm: Arm, offset: int) -> Config:
        """Return a run's settings, with its folder, and the token cache and the tokenizer that arms share."""
        config = get_config(self.base, arm.settings)
        config.seed += offset
        varies_data = re.search(r"(^| )data\S*=", arm.name)
        has_own_tokenizer = varies_data or any(setting.startswith("tokenizer") for setting in arm.settings)
        if config.from_scratch and not (has_own_tokenizer or config.tokenizer.file):
            source = [checksum(file) for file in sorted(arm.code.glob("tokenizer/*.py"))]
            first_data = next(iter(self.first_seen.values()))["train"]
            name = f"tokenizer-{_hash(source, self.base['tokenizer'], first_data)}.json"
            config.tokenizer.file = str(self.root / name)
        settings: dict[str, Any] = given_settings(config) | {"run_dir": None, "seed": None, "logging": None}
        settings["tokenizer"]["file"] = Path(config.tokenizer.file or "").name  # so that a sweep's folder can be moved
        stem = as_file_name(arm.name, *arm.settings)
        folder = self.root / f"{stem}-{_hash(settings, self.fingerprint(arm))}"
        self.folders.add(folder)
        for older in self.root.glob(f"{stem}-{'[0-9a-f]' * 8}"):
            if self.superseded and older not in self.folders:
                self.superseded.mkdir(parents=True, exist_ok=True)
                older.rename(self.superseded / older.name)
        config.run_dir = str(folder / f"seed-{config.seed}")
        if has_setting(arm.code, "cache_dir"):
            config.data.cache_dir = config.data.cache_dir or str(self.root / "cache")
        return config


def has_setting(code: Path, key: str) -> bool:
    """Return whether the code in this folder, which may be an older revision, knows a setting."""
    return any(key.encode() in file.read_bytes() for file in code.glob("config/*.py"))


def _summarise(arm: Arm, runs: list[Config], failed: int) -> Entry:
    """Return an arm's figures. Its score and its costs are the means over its finished runs, if it has any."""
    results = [read_result(Path(config.run_dir)) for config in runs]
    scores = [result.scores[-1] for result in results]
    entry = {
        "arm": arm.name,
        "settings": list(arm.settings),
        "git_commit": None if arm.code == ROOT else git_state(arm.code)["git_commit"],
        "seeds": [config.seed for config in runs],
        "scores": scores,
        "spread": stdev(scores) if len(scores) > 1 else None,
        "run_dirs": [config.run_dir for config in runs],
        "failed": failed,
    }
    for name in results[0].final if results else ():
        entry[name] = mean(result.final[name] for result in results)
    return entry


@cache
def _checksum(file: Path, changed_at: int) -> str:
    return checksum(file)


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
