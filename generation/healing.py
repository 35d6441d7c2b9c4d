"""Token healing. A prompt such as "def " ends where training saw no boundary, since " main" is one token.

So its last tokens are taken back, and the model writes them again. It may then choose a token that goes further.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

from tokenizer import Tokenizer

MOST_TAKEN_BACK = 4
FALLBACK_BYTE = re.compile(r"<0x[0-9A-F]{2}>")  # a token that is not spelled as its text


def healing_choices(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[list[int]]:
    """Return the ids that may replace each token that is taken back: itself, and those that cover all the rest."""
    spellings, ids = _sorted_vocabulary(tokenizer)
    choices: list[list[int]] = []
    rest = ""
    taken_back = 0
    for token in reversed(prompt[1:][-MOST_TAKEN_BACK:]):
        if token in tokenizer.special_ids.values():
            break
        rest = (tokenizer.backend.id_to_token(token) or "") + rest
        longer = ids[bisect_left(spellings, rest + "\0") : bisect_left(spellings, rest + "\U0010ffff")]
        choices.insert(0, [token, *longer])
        # A cut inside a character would leave no clear end to the text that stays.
        if longer and tokenizer.decode(prompt).startswith(tokenizer.decode(prompt[: -len(choices)])):
            taken_back = len(choices)
    return choices[len(choices) - taken_back :]


@lru_cache(maxsize=2)
def _sorted_vocabulary(tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    vocabulary = tokenizer.backend.get_vocab()
    spellings = sorted(each for each in vocabulary if not (each in tokenizer.special_ids or FALLBACK_BYTE.match(each)))
    return spellings, [vocabulary[each] for each in spellings]
