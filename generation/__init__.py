"""Sampling and chat."""

from generation.chat import Chat
from generation.sampling import generate_tokens
from generation.terminal import run_in_terminal
from generation.text import generate, stream_text

__all__ = ["Chat", "generate", "generate_tokens", "run_in_terminal", "stream_text"]
