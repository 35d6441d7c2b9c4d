"""Questions as the data of a run: what a row means, and the order in which they are asked."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from config import Config, UserError
from data import BadRecord, Corpus, Cursor, RecordFormat
from evaluation.answers import encode_question
from generation.conversations import Question, Row, conversation_text, header_columns, question_text, read_question
from launch import Plan
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder

MOST_HELD_OUT = 256  # of a source's held-out questions, only so many are answered at each validation


class QuestionFormat(RecordFormat):
    """Reads records as questions. They have the keys of chat rows, so that both hold out the same."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = header_columns(config.data)

    def read(self, record: Any, text_key: str, location: object) -> Question | None:
        """Return a row's question, or None if a field says not to learn it."""
        assert self.config.grpo
        row = Row(record, self.config.data)
        if not row.is_learned():
            return None
        if row.find("choices", "options") or ("a" in row and "b" in row and not row.question_keys):
            raise BadRecord("grpo cannot learn from choices. Put them into the question, and make the answer a text")
        needs_answer = self.config.grpo.reward in ("exact_match", "last_number")
        return read_question(row, needs_answer)._replace(location=str(location))

    def texts(self, document: Question) -> list[str]:
        """Return the prompt and the answer."""
        return [conversation_text(document.turns), document.answer]

    def key(self, document: Question) -> str:
        """Return what the user asks."""
        return question_text(document.turns)

    def count_tokens(self, documents: Sequence[Question], tokenizer: Tokenizer) -> int:
        """Count as if every reply filled the context, as `batch_tokens` does."""
        return len(documents) * self.config.batch_tokens // self.config.training.batch_size

    def held_out_before_format_4(self, documents: list[Question]) -> list[Question]:
        """Return the 2% of the questions that have the lowest hashes, and at most 256."""
        by_hash = {hashlib.sha256(conversation_text(each.turns, "\0").encode()).digest(): each for each in documents}
        count = min(max(1, round(0.02 * len(by_hash))), MOST_HELD_OUT)
        return [by_hash[digest] for digest in sorted(by_hash)[:count]]


class Questions:
    """A run's questions, in memory. One that leaves no room for a reply is a bad record."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.encoder = ChatEncoder(plan.tokenizer, plan.description.date)
        self.train = [self._read(corpus) for corpus in plan.splits.train]
        limit = None if plan.config.data.validation else MOST_HELD_OUT
        self.validation = {corpus.name: self._read(corpus)[:limit] for corpus in plan.splits.validation}

    def _read(self, corpus: Corpus) -> list[Question]:
        questions = []
        for question in corpus.documents():
            try:
                encode_question(question, self.plan.tokenizer, self.encoder, self.plan.config.model.seq_len)
                questions.append(question)
            except UserError:
                if self.plan.config.data.on_bad_record != "skip":
                    raise
        if not questions:
            raise corpus.empty_error()
        return questions

    def summary(self) -> dict[str, str]:
        """Return the lines of the start-up summary that count questions in place of tokens."""
        config = self.plan.config
        assert config.grpo
        return {
            "batch": f"{config.training.batch_size} questions per step, with {config.grpo.group_size} replies to each",
            "corpus": f"{sum(map(len, self.train)):,} questions",
            "time": "depends on the replies. The counts of tokens are for replies that fill the context.",
        }


class QuestionStream(Iterator[tuple[list[Question], list[Cursor]]]):
    """Yields each step's questions, with the cursors after them. A cursor counts each question as one token."""

    def __init__(self, plan: Plan, questions: list[list[Question]], cursors: Sequence[Cursor]) -> None:
        self.plan = plan
        self.cursors = list(cursors)
        self.sources = [self._shuffled(index, each) for index, each in enumerate(questions)]
        self.weights = np.array([corpus.weight for corpus in plan.splits.train], float)

    def _shuffled(self, source: int, questions: list[Question]) -> Iterator[Question]:
        size = len(questions)
        epoch, start = divmod(round(self.cursors[source].epochs * size), size)
        while epoch != self.plan.length.epochs:
            order = np.random.default_rng([self.plan.config.seed, source, epoch]).permutation(size)
            for taken, index in enumerate(order[start:], start + 1):
                cursor = self.cursors[source]
                self.cursors[source] = replace(cursor, epochs=epoch + taken / size, tokens=cursor.tokens + 1)
                yield questions[index]
            epoch += 1
            start = 0

    def __next__(self) -> tuple[list[Question], list[Cursor]]:
        batch: list[Question] = []
        owed = np.array([cursor.owed for cursor in self.cursors], float)
        for _ in range(self.plan.config.training.batch_size):
            source = owed.argmax()  # the one that is furthest behind its share
            batch += islice(self.sources[source], 1)
            owed += self.weights / self.weights.sum()
            owed[source] -= 1
        if not batch:
            raise StopIteration
        self.cursors = [replace(cursor, owed=value) for cursor, value in zip(self.cursors, owed.tolist(), strict=True)]
        return batch, list(self.cursors)

    def prefetch(self) -> None:
        """Do nothing, since the questions are in memory."""

    close = prefetch
