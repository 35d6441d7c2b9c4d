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


def test_a_dry_run_says_the_same_before_the_download_and_guesses_no_epoch(configure, tmp_path):
    def report(**changes):
        config = configure(tokenizer__vocab_size=300, training__stages=[{"start": 0, "seq_len": 8}], **changes)
        return dict(line.split(maxsplit=1) for line in dry_run(config))

    origin = {"source": {"inline": ["A text."]}, "train_documents": 1}
    missing = {"data__train": tmp_path / "a.jsonl", "data__origin": origin}
    before = report(**missing)
    assert before["corpus"].startswith("not checked") and before["FLOPs"] == report()["FLOPs"]
    assert report(**missing, training__num_epochs=1)["length"] == "depends on the corpus"
