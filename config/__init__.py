"""Typed settings, their loading, and the errors that every other package raises."""

from config.data import DataConfig, SourceConfig, TokenizerConfig
from config.loading import get_config, given_settings, parse_config, read_json
from config.messages import RunError, UserError, import_extra, notice, printable, require_list, run_command
from config.model import ModelConfig
from config.settings import Config, GenerationConfig, LoraConfig, OptimizerConfig, RuntimeConfig, TrainingConfig
