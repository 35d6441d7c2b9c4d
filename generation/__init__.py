"""Continuing texts, chat, and replies in batches. All of them run the loop in model/sampling.py."""

from generation.chat import Chat
from generation.continuation import Reply
from generation.replies import reply, sample_replies
from generation.text import generate, stream_text

__all__ = ["Chat", "Reply", "generate", "reply", "sample_replies", "stream_text"]
