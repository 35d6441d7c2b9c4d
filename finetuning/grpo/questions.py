"""Task rows as the data of a run that learns from rewards. They are held in memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from config import Config, UserError
from data import Corpus, Cursor, Splits, Tally
from data.chat.corpus import ChatCorpus
from data.corpus import Placed, StreamSettings
from data.opening import Opener, Stored, training_sources
from data.readers import BadRecord
from data.readers.memory import InMemory
from data.records import content_hash, find_key, optional_field, require_object
from evaluation.answers import Question, read_question
from generation.files import located_records
from generation.prompts import encode_conversation
from tokenizer import ChatEncoder, Conversation, Message, Tokenizer

HELD_OUT_FRACTION, MOST_HELD_OUT = 0.02, 256


class QuestionCorpus(ChatCorpus):
    """A sequence of this corpus is no text, since that is yet to be sampled. It is `number`, and a question's index."""

    truncates = False
    run: Config
    number = 0  # among the corpora of a mixture
    questions: list[Question]
    tally: Tally

    @classmethod
    def read_all(cls, corpus: Corpus, run: Config, encoder: ChatEncoder, number: int) -> "QuestionCorpus":
        """The questions in the sources of `corpus`. One that leaves no room for a reply is a bad record."""
        self = cls(corpus.sources, run.data, corpus.name, corpus.weight)
        self.run, self.number, self.questions, self.tally = run, number, [], Tally()
        for record, locate in (row for source in self.sources for row in located_records(source)):
            try:
                question = self._question(record)
                encode_conversation(encoder, question.turns, run.model.seq_len)
                self.questions.append(question._replace(locate=locate))
                self.tally.records += 1
            except BadRecord as problem:
                self._note_bad(problem, locate, self.tally)
        self.check_bad_share(self.tally)
        if not self.questions:
            raise self.empty_error()
        return self

    def _question(self, record: Any) -> Question:
        assert self.run.grpo
        row, data = dict(require_object(record)), self.config
        needs_answer = self.run.grpo.reward in ("exact_match", "last_number")
        if not (data.question_key and data.answer_key):
            return read_question(row, needs_answer)
        for key in (data.question_key, data.answer_key):
            if not find_key(row, key):
                raise BadRecord(f"there is no field {key!r}, only {list(row)[:20]}")
        keys = {"system": "system", "question": data.question_key, "answer": data.answer_key}
        named = {name: value for name, key in keys.items() if (value := optional_field(row, key)) is not None}
        return read_question(named, needs_answer)._replace(row=row | named)

    def to_document(self, record: Any, text_key: str) -> Conversation:
        """The question and its answer as a chat, for the reports on the data."""
        return _as_chat(self._question(record))

    def shuffled(self, cursor: Cursor, settings: StreamSettings) -> Iterator[Placed]:
        """Each epoch has an order of its own. The cursor counts each question as one token."""
        size, tokens = len(self.questions), count(cursor.tokens + 1)
        epoch, start = divmod(round(cursor.epochs * size), size)
        while settings.epochs is None or epoch < settings.epochs:
            order = np.random.default_rng([settings.seed, self.number, epoch]).permutation(size)
            for taken, index in enumerate(order[start:], start + 1):
                after = partial(replace, cursor, epochs=epoch + taken / size, tokens=next(tokens), bad=self.tally.bad)
                yield np.array([self.number, index]), after
            epoch, start = epoch + 1, 0

    def carry_over(self, cursor: Cursor, before: tuple[int, int], now: tuple[int, int]) -> Cursor:
        """A branch goes on from the same fraction of the epoch."""
        return cursor

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """As if every reply filled the context, which is how `batch_tokens` counts."""
        return len(self.questions) * self.run.batch_tokens // self.run.training.batch_size

    def hold_out(self, name: str, record: Any = None) -> "QuestionCorpus":
        """The questions with the lowest hashes, so that the choice needs no record, and no copy is trained on."""
        by_hash = {content_hash(tuple(question.turns)): question for question in self.questions}
        if len(by_hash) < 2:
            raise UserError("There are too few questions to hold any out. Add more, or set data.validation.")
        size = min(max(1, round(HELD_OUT_FRACTION * len(by_hash))), MOST_HELD_OUT)
        chosen = {digest: by_hash[digest] for digest in sorted(by_hash)[:size]}
        self.questions = [each for each in self.questions if content_hash(tuple(each.turns)) not in chosen]
        self.held_out = {_as_chat(question): 0 for question in chosen.values()}
        held = QuestionCorpus([InMemory([each.row for each in chosen.values()], "held out")], self.config, name)
        held.run, held.questions = self.run, list(chosen.values())
        return held


def _as_chat(question: Question) -> Conversation:
    return (*question.turns, Message("assistant", question.answer))


def open_questions(
    run: Config, tokenizer: Tokenizer, stored: Stored, documents: Iterable[Mapping[str, Any]] | None = None
) -> Splits:
    """What `open_splits` is to other runs."""
    opener, encoder = Opener(run.data, stored), ChatEncoder(tokenizer)
    train, validation = (
        [QuestionCorpus.read_all(corpus, run, encoder, number) for number, corpus in enumerate(corpora)]
        for corpora in opener.open_run(training_sources(run.data, documents))
    )
    validation = validation or [corpus.hold_out(corpus.name if len(train) > 1 else "") for corpus in train]
    return Splits([*train], [*validation], opener.commits)


def questions_of(corpus: Corpus) -> list[Question]:
    """The questions of a corpus that `open_questions` has opened."""
    assert isinstance(corpus, QuestionCorpus)
    return corpus.questions
