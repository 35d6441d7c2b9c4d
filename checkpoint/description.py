"""What was decided at the start of a run, as its folder and each of its checkpoints store it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from config import Config


@dataclass(frozen=True)
class Stage:
    """A stretch of steps whose batches have one shape and one mixture. A run has at least one."""

    first_step: int  # steps count from 1
    seq_len: int  # of the rows that the model sees. It divides `model.seq_len`.
    batch_size: int  # in sequences of `model.seq_len`
    weights: dict[str, float] | None = None  # by source name. A source that is not named has its own.
    softmax_sample: int | None = None  # how many vocabulary entries the loss scores. None is all.


@dataclass(frozen=True)
class Length:
    """How long a run is. Stages and branches may change the batch, so progress is counted in tokens."""

    steps: int  # an estimate, if there are `epochs`
    stages: tuple[Stage, ...]  # a branch has only those from where it left its parent
    sequence_tokens: int  # tokens per unit of `batch_size`
    epochs: int | None = None  # if the length is in epochs
    start_tokens: int = 0  # of a branch's parent

    @property
    def tokens(self) -> int:
        """The tokens of the whole run, with those of a branch's parent."""
        return self.tokens_at(self.steps)

    def stage_at(self, step: int) -> Stage:
        """Return the stage of a step, which counts from 1."""
        started = [stage for stage in self.stages if stage.first_step <= step]
        return started[-1] if started else self.stages[0]

    def stage_tokens(self, step: int) -> list[int]:
        """Return each stage's tokens up to and including this step, with their padding."""
        ends = [min(stage.first_step, step + 1) for stage in self.stages[1:]] + [step + 1]
        return [
            max(0, end - stage.first_step) * stage.batch_size * self.sequence_tokens
            for stage, end in zip(self.stages, ends, strict=False)
        ]

    def tokens_at(self, step: int) -> int:
        """Return the tokens of all batches up to and including this step."""
        return self.start_tokens + sum(self.stage_tokens(step))

    def fraction(self, step: int, epochs: float) -> float:
        """Return how much of the run is done after this step, by which the data has been read `epochs` times."""
        return epochs / self.epochs if self.epochs else self.tokens_at(step) / self.tokens


@dataclass(frozen=True)
class Description:
    """A run as `config.json` and `run.json` store it. Unlike its `Plan`, this does not depend on the machine."""

    config: Config  # with every value written out
    given: dict[str, Any]  # the settings that must match on a resume, before any was inherited or filled in
    lr_is_given: bool  # `optimizer.lr` is the user's choice, and so also applies to an optimizer of their own
    length: Length
    vocab_size: int
    train: list[dict[str, Any]]  # for each corpus: its identity, how it is read, and what is held out of it
    trained_context: int  # the longest context of this run, or of any model that it started from
    is_chat: bool  # whether this run, or a model that it started from, was trained on conversations
    date: str  # the day on which the run began, for chat templates that show one
    validation: dict[str, str] | None = None  # each set's fingerprint
    tokenizer: str | None = None  # its fingerprint
    documents_from_python: bool = False  # so `data.train` was not used

    def files(self) -> dict[str, str]:
        """Return the content of the two files, by name."""
        rest = vars(self) | {"length": asdict(self.length)}
        del rest["config"]
        return {"config.json": self.config.model_dump_json(indent=2) + "\n", "run.json": json.dumps(rest) + "\n"}
