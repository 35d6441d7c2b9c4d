"""Conversations as training data. They stay whole in a sequence, and only their answers count in the loss."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from config import Config
from data.records import Encoded, RecordFormat
from generation.conversations import Row, header_columns, question_text, read_conversation
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder, ContextMessage, Conversation, TemplateError

MOST_COUNTED = 5000  # rows that are encoded at the start, to count those that are cut
cached_encoder = lru_cache(maxsize=2)(ChatEncoder)


class ChatFormat(RecordFormat):
    """Reads records as conversations."""

    keeps_whole = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = header_columns(config.data)

    def read(self, record: Any, text_key: str, location: object) -> Conversation:
        """Return a row's conversation, which is empty if the row says not to learn it."""
        return read_conversation(Row(record, self.config.data))

    def texts(self, document: Conversation) -> list[str]:
        """Return the text of each turn."""
        return [text for turn in document for text in (turn.reasoning, turn.content) if text]

    def key(self, document: Conversation) -> str:
        """Return what the user asks."""
        return question_text(document)

    def to_record(self, document: Conversation) -> dict[str, Any]:
        """Return the turns in the layout of messages."""
        turns = [turn._asdict() | ({"weight": 0} if isinstance(turn, ContextMessage) else {}) for turn in document]
        return {"messages": turns}

    def encode(self, documents: Sequence[Conversation], tokenizer: Tokenizer, seq_len: int | None) -> Encoded:
        """Tokenize conversations. A long one loses its end, and its prompt's middle until the answer has half."""
        pieces = []
        is_cut = []
        for turns in documents:
            try:
                encoded = np.array(cached_encoder(tokenizer, self.date).encode(turns), np.int32)  # (ids and mask, time)
            except TemplateError as error:
                raise TemplateError(f"In the chat that begins {turns[0].content[:60]!r}, {error}.") from None
            room = seq_len + 1 if seq_len else encoded.shape[1]
            is_cut.append(encoded.shape[1] > room)
            prompt_length = encoded[1].argmax()
            excess = min(encoded.shape[1] - room, prompt_length - room // 2)
            if excess > 0:  # the template's markers are at the ends
                start = (prompt_length - excess) // 2
                encoded = np.delete(encoded, slice(start, start + excess), axis=1)
            pieces.append(encoded[:, :room])
        ids, is_learned = np.hstack(pieces)
        return Encoded(ids, np.array([piece.shape[1] for piece in pieces]), is_learned > 0, np.array(is_cut))

    def count_cut(self, documents: Sequence[Conversation], tokenizer: Tokenizer, seq_len: int) -> int:
        """Count the conversations that do not fit a sequence, or estimate that where there are very many."""
        probe = documents[:: len(documents) // MOST_COUNTED + 1]
        return round(self.encode(probe, tokenizer, seq_len).is_cut.mean() * len(documents))

    def encoding_settings(self, tokenizer: Tokenizer, seq_len: int) -> object:
        """Return the template and the context."""
        return cached_encoder(tokenizer, self.date).fingerprint, tokenizer.conventions, seq_len
