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
        """A conversation that is too long loses its end, and as much of its prompt as leaves half for the answer."""
        encoder = cached_encoder(tokenizer, self.date)
        pieces = []
        is_cut = []
        for turns in documents:
            encoded = _encode(encoder, turns)  # (2, length): the ids and the loss mask
            room = seq_len + 1 if seq_len else encoded.shape[1]
            is_cut.append(encoded.shape[1] > room)
            while (excess := min(encoded.shape[1] - room, int(encoded[1].argmax()) - room // 2)) > 0:
                shorter = _drop_from_prompt(turns, excess, tokenizer)
                if shorter == turns:  # only the template's own text is left
                    break
                turns = shorter
                encoded = _encode(encoder, turns)
            pieces.append(encoded[:, :room])
        ids, is_learned = np.hstack(pieces)
        return Encoded(ids, np.array([piece.shape[1] for piece in pieces]), is_learned > 0, np.array(is_cut))

    def count_cut(self, documents: Sequence[Conversation], tokenizer: Tokenizer, seq_len: int) -> int:
        """Count the conversations that do not fit a sequence, or estimate that where there are very many."""
        probe = documents[:: len(documents) // MOST_COUNTED + 1]
        return round(np.mean(self.encode(probe, tokenizer, None).lengths > seq_len + 1) * len(documents))

    def encoding_settings(self, tokenizer: Tokenizer, seq_len: int) -> object:
        """Return the template and the context."""
        return cached_encoder(tokenizer, self.date).fingerprint, tokenizer.conventions, seq_len


def _encode(encoder: ChatEncoder, turns: Conversation) -> np.ndarray:
    try:
        return np.array(encoder.encode(turns), np.int32)
    except TemplateError as error:
        raise TemplateError(f"In the chat that begins {turns[0].content[:60]!r}, {error}.") from None


def _drop_from_prompt(turns: Conversation, excess: int, tokenizer: Tokenizer) -> Conversation:
    """Drop the prompt's oldest exchange, or else about `excess` tokens from the start of its longest turn."""
    answer = next((index for index, turn in enumerate(turns) if turn.is_learned), 0)
    questions = [index for index in range(answer) if turns[index].role == "user"]
    if len(questions) > 1:
        return turns[: questions[0]] + turns[questions[1] :]
    if not answer:
        return turns
    longest = max(range(answer), key=lambda index: len(turns[index].content))
    text = turns[longest].content
    starts = [start for start, _ in tokenizer.backend.encode(text).offsets] or [0]
    cut = next((start for start in starts[excess:] if start), starts[-1])  # one character may be several tokens
    return (*turns[:longest], turns[longest]._replace(content=text[cut:]), *turns[longest + 1 :])
