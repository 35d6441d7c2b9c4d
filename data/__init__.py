"""The data path: every source becomes shuffled shards of tokens.

    sources   |-------------- a.jsonl --------------|------ b.jsonl ------|   laid end to end
    parts     | 1 | 2 | 0 | 2 | 0 | 1 | 0 | 1 | 2 | 1 | 2 | 0 | 2 | 0 | 1 |   each belongs to one section
    sections  Each is a sample from all over the corpus. An epoch visits them in a seeded order.
    shards    A section is one shard of 12 MB. With files that cannot seek, it is larger, and gives several.
    tokens    A shard loses its validation text, is tokenized, and is cached. No shard depends on the seed.
    rows      Each epoch shuffles a shard's documents, cuts them into rows at a new offset, and shuffles the rows.

`splits.py` opens a run's data, `corpus.py` makes the shards, `shards.py` their tokens, and `stream.py` the batches.
"""

from data.batch import Batch
from data.corpus import Corpus
from data.finding import find_files
from data.opening import read_rows
from data.ordered import OrderedBatches
from data.records import BadRecord, RecordFormat
from data.splits import Splits, open_splits
from data.stream import BatchStream, Cursor, stream_metrics
