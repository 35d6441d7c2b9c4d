import pytest
import tokenizers

from data import corpus, held_out
from data.readers import file, text
from tokenizer import adopt_tokenizer


@pytest.fixture
def scaled_down(monkeypatch):
    """All sizes at about a thousandth, so that 200 kB are shuffled as 200 MB are."""
    monkeypatch.setattr(file, "PART_BYTES", 256)
    monkeypatch.setattr(text, "LONGEST_WHOLE", 1024)
    monkeypatch.setattr(corpus, "SHARD_BYTES", 12_000)
    monkeypatch.setattr(corpus, "GROUP_LENGTH", 2000)
    monkeypatch.setattr(held_out, "MOST_HELD_OUT", 2000)


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """A tokenizer in which the word `w7` has the id 7, so that every token of a test's data can be different."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save(str(path := tmp_path_factory.mktemp("words") / "tokenizer.json"))
    return adopt_tokenizer(path, {})
