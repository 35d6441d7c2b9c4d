"""Byte-level BPE: training, encoding and the chat template."""

from tokenizer.bpe import SPECIAL_TOKENS, Tokenizer
from tokenizer.learning import adopt_tokenizer, train_tokenizer
