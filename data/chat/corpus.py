"""A corpus of conversations, which stay whole in a sequence, and in which only the answers count in the loss."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from data.batch import DOCUMENT_START, TRUNCATED
from data.chat.conversations import ConversationReader
from data.records import Document, require_object
from data.text.corpus import TextCorpus
from data.text.encoding import Encoder
from data.text.packing import NOTHING, EncodedGroups, PackedSequence, sequence_before
from tokenizer import ChatEncoder, Conversation, Message, TemplateError, Tokenizer


def pack_conversations(
    groups: EncodedGroups, seq_len: int, offset: int = 0, shift: bool = False
) -> Iterator[PackedSequence]:
    """Conversations stay whole, so none is shifted: one that does not fit begins the next sequence."""
    sequence = NOTHING
    for group, encoded in groups:
        length = encoded.shape[1]
        starts = offset + np.flatnonzero(encoded[1, offset:] & DOCUMENT_START)
        for start, end in pairwise([*starts.tolist(), length]):
            if sequence.shape[1] + end - start > seq_len + 1:
                yield sequence_before(sequence, group, start, length)
                sequence = NOTHING
            sequence = np.hstack((sequence, encoded[:, start:end]))
        offset = 0
    if sequence.size:
        yield sequence_before(sequence, group, length, length)


class ChatCorpus(TextCorpus):
    """Conversations take the path of text, but are read, encoded and packed in their own way."""

    truncates = True
    can_change_seq_len = False
    reserves_named_fields = True  # a field that the settings name loses its usual meaning
    pack = staticmethod(pack_conversations)

    def to_document(self, record: Any, text_key: str) -> Document:
        """The conversation in a record. Raises `BadRecord`."""
        if isinstance(record, tuple) and record and isinstance(record[0], Message):  # held out, so already read
            return record
        return self.read_conversation(require_object(record))

    def read_conversation(self, record: Mapping[str, Any]) -> Conversation:
        """The conversation in a row."""
        return ConversationReader(self, self.reserves_named_fields).read(record)

    def encoder(self, tokenizer: Tokenizer, seq_len: int) -> Encoder:
        """A conversation that is too long for a sequence keeps its start."""
        chat, room = ChatEncoder(tokenizer), seq_len + 1

        def encode(conversations: Sequence[Conversation]) -> np.ndarray:
            pieces = []
            for messages in conversations:
                encoded = _encode(chat, messages)
                flags = DOCUMENT_START if encoded.shape[1] <= room else DOCUMENT_START | TRUNCATED
                encoded = self.shorten_prompt(chat, messages, encoded, room)
                encoded[1, 0] = flags
                pieces.append(encoded[:, :room])
            return np.hstack(pieces)

        return encode

    def shorten_prompt(self, chat: ChatEncoder, messages: Conversation, encoded: np.ndarray, room: int) -> np.ndarray:
        """Cut the prompt's text until the conversation fits, or its first answer gets half the room."""
        while (excess := prompt_excess(encoded, room)) > 0:
            shorter = _drop_from_prompt(messages, excess, chat.tokenizer)
            if shorter == messages:  # only the template's own text is left
                break
            messages, encoded = shorter, _encode(chat, shorter)
        return encoded


def prompt_excess(encoded: np.ndarray, room: int) -> int:
    """By how many tokens the prompt of an encoded conversation is too long."""
    return min(encoded.shape[1] - room, int(encoded[1].argmax()) - room // 2)


def _encode(chat: ChatEncoder, messages: Conversation) -> np.ndarray:
    try:
        return np.array(chat.encode(messages), np.int32)
    except TemplateError as error:
        raise TemplateError(f"In the chat that begins {messages[0].content[:60]!r}, {error}.") from None


def _drop_from_prompt(messages: Conversation, excess: int, tokenizer: Tokenizer) -> Conversation:
    """Drop the prompt's oldest exchange, or else about `excess` tokens from the start of its longest turn."""
    answer = next((index for index, message in enumerate(messages) if message.is_learned), 0)
    questions = [index for index in range(answer) if messages[index].role == "user"]
    if len(questions) > 1:
        return messages[: questions[0]] + messages[questions[1] :]
    if not answer:
        return messages
    longest = max(range(answer), key=lambda index: len(messages[index].content))
    text = messages[longest].content
    starts = [start for start, _ in tokenizer.backend.encode(text).offsets] or [0]
    cut = next((start for start in starts[excess:] if start), starts[-1])  # one character may be several tokens
    return (*messages[:longest], messages[longest]._replace(content=text[cut:]), *messages[longest + 1 :])
