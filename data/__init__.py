"""Files and streams -> records -> documents -> tokens -> rows -> batches."""

from data.corpus import Corpus, Tally, open_corpus
from data.cursor import Cursor
from data.ordered import OrderedBatches
from data.origin import download_missing, missing_downloads, remove_downloads
from data.packing import Batch
from data.report import describe_splits, show_examples
from data.splits import Splits, open_splits, validation_corpora
from data.stream import BatchStream, stream_metrics

__all__ = [
    "Batch",
    "BatchStream",
    "Corpus",
    "Cursor",
    "OrderedBatches",
    "Splits",
    "Tally",
    "describe_splits",
    "download_missing",
    "missing_downloads",
    "open_corpus",
    "open_splits",
    "remove_downloads",
    "show_examples",
    "stream_metrics",
    "validation_corpora",
]
