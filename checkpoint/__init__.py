"""The stored formats: write, verify, find, load."""

from checkpoint.description import Description, Length, Stage
from checkpoint.folder import FORMAT_VERSION, Checkpoint, write_atomically, write_checkpoint
from checkpoint.run_folder import RunFolder, find_checkpoint, read_metrics
from checkpoint.tensors import is_sharded, local_part
