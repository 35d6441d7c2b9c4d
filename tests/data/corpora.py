"""Opening corpora and taking their batches, without a run."""

import json
from contextlib import closing
from itertools import islice
from pathlib import Path

from config import get_config
from data import BatchStream, Cursor, open_splits
from data.opening import Opener
from launch.addons import record_format

UNRELATED = {"inline": "Nothing that is trained on."}


def format_of(**data):
    return record_format(get_config({"data": json.loads(json.dumps(data, default=str))}))


def corpus_of(source, **settings):
    opener = Opener(format_of(train=source, **settings))
    return opener.join(opener.open(opener.config.train), "train")


def documents_of(source, **settings):
    return list(corpus_of(source, **settings).documents())


def splits_of(train, validation=None, stored=(), **settings):
    stored = json.loads(json.dumps(stored))
    return open_splits(format_of(train=train, validation=validation, **settings), stored=stored)


def documents(corpora):
    return [document for corpus in corpora for document in corpus.documents()]


def shard_documents(corpus):
    return [each for section in range(corpus.sections) for shard in corpus.shards(section) for each in shard.content]


def take(corpora, tokenizer, count=None, shape=(4, 32), seed=1, cursors=None, **options):
    """Each batch's inputs, targets and cursors. The `cursors` to start from go through JSON, as in a checkpoint."""
    cursors = cursors and [Cursor.from_json(json.loads(json.dumps(each.to_json()))) for each in cursors]
    with closing(BatchStream(corpora, tokenizer, shape, seed, cursors, **options)) as stream:
        return [(batch.tokens.tolist(), batch.targets.tolist(), after) for batch, after in islice(stream, count)]


def targets_of(batches):
    return [token for _, targets, _ in batches for row in targets for token in row if token >= 0]


def fill(folder: Path, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


def as_jsonl(texts, key="text"):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts)
