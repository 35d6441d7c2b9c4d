from dataclasses import replace

import numpy as np
import pytest
from fixtures import prose

from config import TokenizerConfig, UserError
from evaluation import compare_models
from interop import open_model
from tokenizer import train_tokenizer


def test_what_would_be_another_text_for_each_tokenizer_is_refused(trained_run, tmp_path, monkeypatch):
    other = replace(open_model(trained_run), tokenizer=train_tokenizer(prose(20), TokenizerConfig(vocab_size=280)))
    models = {"run": open_model(trained_run), "same": open_model(trained_run), "other": other}
    monkeypatch.setattr("evaluation.command.open_model", models.get)
    np.arange(11, 200, dtype=np.uint16).tofile(ids := tmp_path / "val.bin")
    assert compare_models(["run", "same"], [str(ids)])["same"]["tokens"] == 188
    with pytest.raises(UserError, match="another text"):
        compare_models(["run", "other"], [str(ids)])
    with pytest.raises(UserError, match="another text"):
        compare_models(["run", "other"], overrides=["data.validation_max_tokens=50"])
