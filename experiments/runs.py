"""A sweep's runs. Each one's folder is named by a hash of all that its result depends on, so none is ever stale."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, product
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from checkpoint import read_metrics, write_atomically
from checkpoint.folder import checksum
from config import Config, RunError, UserError, get_config, given_settings, notice, parse_config
from config.signals import StopSignals
from experiments.arms import Arm, key_of, short_hash
from experiments.jobs import Slot, run_job
from launch import World, addons
from launch.data import open_data
from launch.start import find_start
from training.provenance import ROOT, code_hash


@dataclass(frozen=True)
class Result:
    """A finished run's validations and costs. A run that learns from rewards has those in place of bits per byte."""

    tokens: list[int]
    seconds: list[float]
    bits_per_byte: list[float]
    epochs: float = 0.0  # of the source that was read most often
    validation_bytes: int | None = None
    rewards: list[float] = field(default_factory=list)
    steps: int = 1
    parameters: int = 0
    flops_per_token: int = 0  # the mean over its stages
    seed: int = 0
    run_dir: str = ""

    @property
    def scores(self) -> list[float]:
        """The rewards, or else the bits per byte."""
        return self.rewards or self.bits_per_byte

    @property
    def tokens_per_second(self) -> float:
        """The speed over the whole run."""
        return self.tokens[-1] / self.seconds[-1]


@dataclass
class Runs:
    """The results and the failures of one arm's seeds."""

    results: list[Result] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def scores(self) -> list[float]:
        """The final score of each seed."""
        return [result.scores[-1] for result in self.results]


class Runner:
    """Trains arms in folders under the `run_dir` of `config`, as many at once as there are `slots`."""

    def __init__(self, config: Config, slots: Sequence[Slot], rerun: bool) -> None:
        self.root = Path(config.run_dir).expanduser()
        self.base = given_settings(config)
        self.base["logging"]["tensorboard_dir"] = None
        self.slots = slots
        self.rerun = rerun
        self.shared_data: Any = None  # the first arm's, on which the shared tokenizer is trained
        self.codes: dict[str, str | None] = {}  # by title, the hash of the checkout that each run began with
        self._released = not rerun
        self._naming = threading.Lock()

    def config(self, arm: Arm, offset: int = 0) -> Config:
        """Return the settings of the arm's run whose seed lies this far after its first."""
        config = get_config(self.base, arm.overrides)
        config.seed += offset
        config.run_dir = str(self.root / arm.folder)
        if "cache_dir" in ((arm.code or ROOT) / "config/data.py").read_text("utf-8"):  # older revisions have no cache
            config.data.cache_dir = config.data.cache_dir or str(self.root / "cache")
        has_own = any(key_of(override).startswith("tokenizer") for override in arm.overrides)
        has_own |= any(override.startswith("data") for override in arm.varied)
        if not (has_own or config.tokenizer.file or config.training.init_from or config.training.resume_from):
            code = [checksum(file) for file in sorted((arm.code or ROOT).glob("tokenizer/*.py"))]
            file = self.root / f"tokenizer-{short_hash(code, self.base['tokenizer'], self.shared_data)}.json"
            released = self.root / "tokenizer.json"  # releases up to format 3 named it so
            config.tokenizer.file = str(released if released.exists() and not arm.code else file)
        return config

    def train(self, arms: Sequence[Arm], offsets: range) -> dict[Arm, Runs]:
        """Train each arm with these seeds, unless that has been done. A failure is noted, and the others go on."""
        runs = {arm: Runs() for arm in arms}
        signals = StopSignals()
        free: SimpleQueue[Slot] = SimpleQueue()
        for slot in self.slots:
            free.put(slot)
        futures = []
        # Releases up to format 3 put no hash in a folder's name. Their runs serve only if no new one stands beside them.
        self._released &= all(len(list((self.root / arm.folder).glob("seed-*/"))) >= len(offsets) for arm in arms)
        with signals.listening(), ThreadPoolExecutor(len(self.slots)) as pool:
            for offset, arm in product(offsets, runs):  # in this order, a slow hour hits all arms alike
                try:
                    config = self.config(arm, offset)
                except UserError as error:
                    runs[arm].failures.append(f"{arm.name}: {error}")
                    continue
                title = f"{' '.join((arm.name, *arm.added))}, seed {config.seed}"
                future = pool.submit(self._train, arm, title, config, free, signals)
                futures.append((arm, title, future))
                file = config.tokenizer.file or "hf:"
                while not (file.startswith("hf:") or Path(file).expanduser().exists() or future.done()):
                    wait([future], timeout=0.1)  # so that the first run trains the tokenizer for all
        if signals.heard:
            notice("The same command resumes the sweep.")
            raise KeyboardInterrupt
        for arm, title, future in futures:
            try:
                runs[arm].results.append(future.result())
            except (RunError, UserError) as error:
                runs[arm].failures.append(f"{title}: {error}")
        return runs

    def _train(self, arm: Arm, title: str, config: Config, free: SimpleQueue[Slot], signals: StopSignals) -> Result:
        if signals.heard:
            raise RunError("The sweep was stopped.")
        with self._naming:
            config.run_dir = str(self._folder(arm, title, config))
        slot = free.get()
        try:
            return run_one(config, arm.code or ROOT, slot, signals)
        finally:
            free.put(slot)

    def _folder(self, arm: Arm, title: str, config: Config) -> Path:
        """Name a run's folder as it starts, since the user may have edited the code or the data meanwhile."""
        ignored: Any = {"run_dir": True, "seed": True, "logging": True, "data": {"cache_dir", "cache_gb", "workers"}}
        settings = parse_config(given_settings(config), title).model_dump(exclude=ignored, exclude_unset=True)
        code = arm.code.name if arm.code else code_hash()
        inputs = identify_inputs(config)
        folder = self.root / f"{arm.folder}-{short_hash(settings, code, inputs)}" / f"seed-{config.seed}"
        released = self.root / arm.folder / folder.name
        for other in (released, *self.root.glob(f"{arm.folder}-{'[0-9a-f]' * 8}/{folder.name}")):
            if self.rerun and other.exists() and other != folder:
                places = (self.root / "superseded" / str(number) / other.relative_to(self.root) for number in count(1))
                place = next(place for place in places if not place.exists())
                place.parent.mkdir(parents=True, exist_ok=True)
                other.rename(place)
        if self._released and not (arm.code or inputs["weights"]):  # train.py refuses other settings or data
            self.codes[title] = None
            return released
        if not arm.code:
            self.codes[title] = code
        return folder


def identify_inputs(config: Config) -> dict[str, Any]:
    """Return the fingerprints of a run's training data, its validation data and the weights that it starts from."""
    config, start = find_start(config, World())
    splits = open_data(addons.prepare_settings(config), start, World(), documents=None, write=True)
    weights = None
    if start.base and start.base.checkpoint:
        weights = start.base.checkpoint.manifest["files"]
    elif start.base:
        weights = [checksum(file) for file in sorted(Path(start.base.name).iterdir()) if file.is_file()]
    train = [corpus["fingerprint"] for corpus in splits.state()]
    return {"train": train, "validation": list(splits.validation_state().values()), "weights": weights}


def run_one(config: Config, code: Path = ROOT, slot: Slot | None = None, signals: StopSignals | None = None) -> Result:
    """Train in a process of its own, unless the run has already finished with these settings and this tokenizer."""
    folder = Path(config.run_dir)
    marker = folder / ".finished"
    settings = json.dumps(given_settings(config), indent=2)
    if not marker.exists() or marker.read_text() != settings + _tokenizer_sum(config):
        notice(f"== {folder}")
        write_atomically(folder.with_suffix(".json"), settings)
        run_job(folder.with_suffix(".json"), code, slot or Slot(), signals or StopSignals())
    result = _read_result(folder, config.seed)
    write_atomically(marker, settings + _tokenizer_sum(config))
    return result


def _tokenizer_sum(config: Config) -> str:
    """The tokenizer is no part of a folder's name, since the first run may be the one that makes its file."""
    with suppress(OSError):
        return checksum(Path(config.tokenizer.file or "").expanduser())
    return ""


def _read_result(folder: Path, seed: int) -> Result:
    steps: dict[int, dict[str, Any]] = {}
    for row in read_metrics(folder):
        steps.setdefault(row["step"], {}).update(row)
    has_rewards = any("validation/reward" in row for row in steps.values())
    key = "validation/reward" if has_rewards else "validation/bits_per_byte"
    rows = [row for row in steps.values() if row.get(key) is not None and "train/tokens" in row]
    if not rows or rows[-1]["step"] != rows[-1]["total_steps"]:
        raise RunError(f"{folder} has no {key} at its last step. It diverged, or its tokenizer loses some of the text.")
    scores = [row[key] for row in rows]
    return Result(
        tokens=[row["train/tokens"] for row in rows],
        seconds=[row["speed/train_seconds"] for row in rows],
        bits_per_byte=[] if has_rewards else scores,
        epochs=max((value for name, value in rows[-1].items() if name.endswith("/epochs")), default=0.0),
        validation_bytes=rows[-1].get("validation/bytes"),
        rewards=scores if has_rewards else [],
        steps=rows[-1]["step"],
        seed=seed,
        run_dir=str(folder),
        **json.loads((folder / ".costs.json").read_bytes()),
    )
