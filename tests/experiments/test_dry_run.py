import pytest
from fixtures import lively_model

from config import UserError
from experiments.dry_run import dry_run


def test_a_dry_run_writes_nothing_and_counts_right(configure, tmp_path):
    lines = list(dry_run(configure(tokenizer__file=tmp_path / "new.json", tokenizer__vocab_size=300)))
    assert not list(tmp_path.iterdir())
    assert lines[0] == f"parameters   {sum(parameter.numel() for parameter in lively_model().parameters()):,}"
    with pytest.raises(UserError, match="body"):
        list(dry_run(configure(data__text_key="body")))
