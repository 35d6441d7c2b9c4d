"""Continuing texts, chat, and replies in batches. All of them run the loop in model/sampling.py."""

from generation.chat import Chat
from generation.continuation import Reply
from generation.replies import generate, reply, sample_replies, stream_text
