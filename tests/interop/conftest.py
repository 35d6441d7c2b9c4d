import copy

import pytest

from checkpoint.stored_model import StoredModel
from config import GenerationConfig
from interop.exporting import write_export


@pytest.fixture
def export(tokenizer):
    """export(model, out) writes a model that is in memory, in any format."""

    def write(model, out, format="transformers", dtype="fp32", generation=None, tokenizer=tokenizer):
        parts = (model.config, model.vocab_size, tokenizer, generation or GenerationConfig())
        stored = StoredModel("This model", *parts, is_chat=False, trained_context=model.config.seq_len)
        return write_export(copy.deepcopy(model), stored, format, out, dtype)

    return write
