"""The decoder and its loss. Nothing here knows of files, ranks or optimizers."""

from model.auxiliary import Auxiliary
from model.block import Block
from model.gpt import GPT
from model.interface import LanguageModel
from model.kernels.loss import IGNORED
from model.objective import Objective
from model.precision import Precision, choose_device, choose_precision, has_bf16_units
from model.variants import build_gpt, build_model
