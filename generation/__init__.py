"""Continuing texts, chat, and replies in batches. All of them run the loop in model/sampling.py."""

from generation.chat import Chat
from generation.continuation import Reply
from generation.replies import reply, sample_replies
from generation.text import generate, stream_text

__all__ = ["Chat", "Reply", "generate", "reply", "sample_replies", "stream_text"]


def generate_tokens(model, prompts, settings):  # type: ignore  # TEMPORARY: use model.sampling.continue_ids
    from model.sampling import continue_ids

    return map(list, zip(*continue_ids(model, prompts, settings), strict=True))
