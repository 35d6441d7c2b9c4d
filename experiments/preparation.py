"""What `prepare.py` does: it describes a run's data, and shows it as the model sees it."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice

from tqdm import tqdm

from checkpoint import RunFolder
from config import Config, printable
from data import Corpus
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
        yield kind if corpus.name in ("", kind) else f"{kind} {corpus.name}"
        for name, count in _count(corpus, plan.tokenizer, seq_len, limit).items():
            yield f"  {name:<17} {count:,}"
    yield from (f"{name}: {line}" for name, line in splits.summary(plan.tokenizer, seq_len).items() if name != "data")
    if show:
        yield "\nTokens between ⟦ and ⟧ count in the loss. Between « and » is text that only spells a control token."
        for corpus in splits.train:
            yield from (f"\n{example}" for example in islice(examples(corpus, plan.tokenizer, seq_len), show))


def _count(corpus: Corpus, tokenizer: Tokenizer, seq_len: int, limit: int | None) -> dict[str, int]:
    if corpus.holds_ids:
        return {"tokens": corpus.size // BYTES_PER_TOKEN}
    records: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for group in corpus.groups(tqdm(islice(corpus.documents(records), limit), leave=False, disable=None)):
        encoded = corpus.format.encode(group, tokenizer, seq_len)
        totals.update(documents=len(group), bytes=len("".join(corpus.texts(group)).encode()), tokens=len(encoded.ids))
        if corpus.format.keeps_whole:
            totals["truncated"] += int(encoded.is_cut.sum())
    return {**totals, "bad records": records["bad"], "repaired records": records["repaired"]}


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
