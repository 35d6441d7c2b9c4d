"""Questions as the data of a run: what a row means, and the order in which they are asked."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from config import Config
from data import BadRecord, Cursor, RecordFormat
from generation.conversations import FieldNames, Question, Row, conversation_text, question_text, read_question
from launch import Plan
from tokenizer import Tokenizer


class QuestionFormat(RecordFormat):
    """Reads records as questions. They have the keys of chat rows, so that both hold out the same."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.names = FieldNames.of(config.data)
        self.columns = self.names.columns()

    def read(self, record: Any, text_key: str, location: object) -> Question | None:
        """Return a row's question, or None if a field says not to learn it."""
        assert self.config.grpo
        row = Row(record, self.names)
        if not row.is_learned():
            return None
        if row.find("choices", "options") or (row.find("a") and row.find("b") and not self.names.question):
            raise BadRecord("grpo cannot learn from choices. Put them into the question, and make the answer a text")
        needs_answer = self.config.grpo.reward in ("exact_match", "last_number")
        return read_question(record, self.names, needs_answer)._replace(location=str(location))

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
        by_hash = {}
        for question in documents:
            texts = [text for turn in question.turns for text in (turn.reasoning, turn.content) if text]
            by_hash[hashlib.sha256("\0".join(texts).encode()).digest()] = question
        count = min(max(1, round(0.02 * len(by_hash))), 256)
        return [by_hash[digest] for digest in sorted(by_hash)[:count]]


class QuestionStream:
    """Yields each step's questions, with the cursors after them. A cursor counts each question as one token."""

    def __init__(self, plan: Plan, questions: list[list[Question]], cursors: Sequence[Cursor]) -> None:
        self.plan = plan
        self.questions = questions  # of each source
        self.cursors = list(cursors)
        self.orders: dict[int, tuple[int, list[Question]]] = {}  # each source's epoch, and its order in that

    def __iter__(self) -> "QuestionStream":
        return self

    def __next__(self) -> tuple[list[Question], list[Cursor]]:
        corpora = self.plan.splits.train
        batch: list[Question] = []
        while len(batch) < self.plan.config.training.batch_size:
            # The source that is furthest behind its share gives the next question.
            source = min(range(len(corpora)), key=lambda index: self.cursors[index].tokens / corpora[index].weight)
            cursor = self.cursors[source]
            size = len(self.questions[source])
            epoch, place = divmod(round(cursor.epochs * size), size)
            if batch and epoch == self.plan.length.epochs:
                break
            if source not in self.orders or self.orders[source][0] != epoch:
                shuffler = random.Random(f"{self.plan.config.seed}/{source}/{epoch}")
                self.orders[source] = (epoch, shuffler.sample(self.questions[source], size))
            batch.append(self.orders[source][1][place])
            self.cursors[source] = replace(cursor, epochs=epoch + (place + 1) / size, tokens=cursor.tokens + 1)
        return batch, list(self.cursors)

    def prefetch(self) -> None:
        """Do nothing, since the questions are in memory."""

    close = prefetch
