"""The data path: read, shuffle, tokenize, pack and batch.

    files      |------------- a.jsonl -------------|---- b.jsonl ----|
    parts      |  0  |  1  |  2  |  3  |  4  |  5  |  6  |  7  |  8  |   256 KiB each, readable in any order
                  each epoch visits the parts in a seeded order
    windows    |  7     2     5  |  0     8     3  |  6     1     4  |   16M characters each
                  the documents of a window are shuffled
    groups     |  |  |  |  |  |  |  |  |  |  |  |  |  |  |  |  |  |  |   256k characters each
                  a thread tokenizes a group, and the tokens are packed into sequences
    blocks     |--------------|--------------|--------------|--------|   4M tokens each
                  the sequences of a block are shuffled
    batches    ||||||||||||||||||||||||||||||||||||||||||||||||||||||||  `batch_size` sequences each

A `Cursor` names a window, a group and a token, where the current block starts, and counts the sequences that the
block has given. A resume reads that window again, and nothing before it.

A *source* (`readers/`) yields *records*, such as JSON objects. A *corpus* (`corpus.py`) joins sources, and gives
sequences to `stream.py`, which makes the batches. Each kind of corpus has a folder:

    text/      the stages above. Parts that cannot be small, such as compressed shards, are read several at a time.
    chat/      the same stages, with rows read as turns, a loss mask, and conversations that are packed whole
    tokens/    token files, which skip all the stages before the blocks

`splits.py` opens the corpora of a run, holds out validation data, and says what the run stores about them.
"""

from data.batch import Batch
from data.corpus import Corpus
from data.cursor import Cursor, Tally
from data.opening import open_corpus
from data.origin import download_missing, missing_downloads, remove_downloads, without_unused_origin
from data.readers import BadRecord
from data.readers.finding import find_files
from data.record_format import RecordFormat
from data.report import describe_splits, show_examples
from data.rows import read_rows
from data.splits import Splits, held_out_corpora, open_splits, validation_corpora
from data.stream import BatchStream, OrderedBatches, stream_metrics

__all__ = [
    "BadRecord",
    "RecordFormat",
    "find_files",
    "read_rows",
    "Batch",
    "BatchStream",
    "Corpus",
    "Cursor",
    "OrderedBatches",
    "Splits",
    "Tally",
    "describe_splits",
    "download_missing",
    "held_out_corpora",
    "missing_downloads",
    "open_corpus",
    "open_splits",
    "remove_downloads",
    "show_examples",
    "stream_metrics",
    "validation_corpora",
    "without_unused_origin",
]
