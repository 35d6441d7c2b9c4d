"""What `prepare.py` does: it describes a run's data, and shows it as the model sees it."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np
from tqdm import tqdm

from checkpoint import RunFolder
from config import Config, printable
from data import Corpus
from data.origin import remove_downloads
from data.sources import BYTES_PER_TOKEN
from launch import Plan, World, make_plan
from tokenizer import Tokenizer


def plan_data(config: Config) -> Plan:
    """Download what is missing, open the data, and find or train the tokenizer, as a run would."""
    folder = RunFolder(config.run_dir)
    if config.training.epochs and not config.model.size and not folder.checkpoint_paths():
        config = config.model_copy(deep=True)
        config.training.num_epochs = None
        config.training.max_steps = 1  # the report needs no length
    with folder.starting(config.tokenizer.file):
        return make_plan(config, World())


def prepare(config: Config, show: int = 0, limit: int | None = None) -> Iterator[str]:
    """Describe the first `limit` documents of each corpus, with `show` examples from each training corpus."""
    plan = plan_data(config)
    splits = plan.splits
    seq_len = plan.config.model.seq_len
    for corpus in (*splits.train, *splits.validation):
        kind = "train" if corpus in splits.train else "validation"
        yield f"{kind} {'' if splits.train == [corpus] else corpus.name}".strip()
        yield from (
            f"  {name:<17} {value}" for name, value in _describe(corpus, plan.tokenizer, seq_len, limit).items()
        )
    yield from (f"{name}: {line}" for name, line in splits.summary(plan.tokenizer, seq_len).items() if name != "data")
    if show:
        yield "\nTokens between ⟦ and ⟧ count in the loss. Between « and » is text that only spells a control token."
        for corpus in splits.train:
            yield from (f"\n{example}" for example in islice(examples(corpus, plan.tokenizer, seq_len), show))


def _describe(corpus: Corpus, tokenizer: Tokenizer, seq_len: int, limit: int | None) -> dict[str, str]:
    if corpus.holds_ids:
        return {"tokens": f"{corpus.size // BYTES_PER_TOKEN:,}"}
    counts: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    for group in corpus.groups(tqdm(islice(corpus.documents(counts), limit), leave=False, disable=None)):
        texts = [text for document in group for text in corpus.format.texts(document)]
        counts["text"] += sum(len(text.encode()) for text in texts)
        encoded = corpus.format.encode(group, tokenizer, seq_len)
        lengths.update(encoded.lengths.tolist())
        counts["cut"] += int(encoded.is_cut.sum())
    tokens = sum(length * count for length, count in lengths.items())
    median, long = np.percentile(list(lengths), (50, 95), weights=list(lengths.values()), method="inverted_cdf")
    return {
        "documents": f"{lengths.total():,}",
        "bytes": f"{counts['text']:,}",
        "tokens": f"{tokens:,}",
        "bytes per token": f"{counts['text'] / tokens:.2f}",
        "length in tokens": f"least {min(lengths):,}, median {median:,}, 95% {long:,}, most {max(lengths):,}",
        "bad records": f"{counts['bad']:,}",
        "repaired records": f"{counts['repaired']:,}",
        **({"truncated": f"{counts['cut']:,}"} if corpus.format.keeps_whole else {}),
    }


def examples(corpus: Corpus, tokenizer: Tokenizer, seq_len: int) -> Iterator[str]:
    """Yield the documents as the model sees them, or for token files some sequences."""
    for document in corpus.documents():
        encoded = corpus.format.encode([document], tokenizer, seq_len)
        end = seq_len + 1 if corpus.holds_ids else None
        yield _spell_out(encoded.ids[:end].tolist(), encoded.is_learned.tolist(), tokenizer)


def _spell_out(ids: list[int], is_learned: list[bool], tokenizer: Tokenizer) -> str:
    special_ids = set(tokenizer.special_ids.values())
    is_learned[0] = False  # the first token is only an input
    text = ""
    for counts_in_loss, places in groupby(range(len(ids)), is_learned.__getitem__):
        piece = ""
        for is_special, run in groupby((ids[place] for place in places), special_ids.__contains__):
            decoded = tokenizer.decode(list(run))
            piece += decoded if is_special else tokenizer.spelling.sub(r"«\g<0>»", decoded)
        text += f"⟦{piece}⟧" if counts_in_loss else piece
    return printable(text)


def clean(config: Config) -> Iterator[str]:
    """Remove what was downloaded and has not changed since, and say what that was."""
    removed = remove_downloads(config.data)
    yield from [f"removed {path}" for path in removed] or ["There are no unchanged downloads to remove."]
