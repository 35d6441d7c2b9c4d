"""Checks that a model sees no later token and no other document, and that its cache changes no result.

They run on copies with noise for their weights, since a new gate usually starts at zero, where it hides any fault.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from config import Config, TrainingConfig, UserError
from model import objective
from model.costs import copy_with_weights, count_parameters
from model.gpt import GPT
from model.interface import LanguageModel

SHORT = 13  # tokens
LONGEST = 4096
NARROW = {"d_model": 32, "q_head": 2, "kv_head": 1, "head_dim": 16, "d_ff": 64}
TOLERANCE = 1e-4  # of the logits' spread. A routed layer rounds differently when its other tokens change.
RANK = 16  # at which large linear layers run


def check_model(model: Any, config: Config, build: Callable[..., Any] | None = None) -> str:
    """Refuse a model that sees what it must not, set its `cache_is_exact`, and return a line for the summary.

    `build` is the function that constructed the model, if that is not its class.
    """
    if not getattr(model, "needs_probe", True):
        return "none, since the model's code is a library's"
    if not getattr(model, "causal", True):
        model.cache_is_exact = False
        return "none, since the model is not meant to be causal"
    outcome = ""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), _CheapOps():
        try:
            copies = _noisy_copies(model, config.model.seq_len, build or type(model))
        except Exception as error:
            return f"none, since the model cannot be copied: {error!r}"
        if isinstance(model, LanguageModel):
            model.cache_is_exact = cache_is_exact(model, copies)
        for (noisy, length), training in product(copies, (True, False)):
            try:
                if length <= SHORT or not config.data.isolates_documents:
                    _check_pass(noisy.train(training), length, is_packed=False)
                if config.data.isolates_documents:
                    _check_pass(noisy.train(training), length, is_packed=True)
                outcome = f"causal over {length:,} tokens"
            except UserError:
                raise
            except Exception as error:  # it may need its GPU, or a length that is a multiple of its chunks
                outcome = outcome or f"none, since the model fails on a CPU: {error!r}"
    return outcome


@torch.no_grad()
def cache_is_exact(model: LanguageModel, copies: list[tuple[Any, int]] | None = None) -> bool:
    """Return whether decoding through the cache agrees with a full pass. An error counts as no."""
    with torch.random.fork_rng(devices=[]), _CheapOps(), suppress(Exception):
        short, long = copies or _noisy_copies(model, model.config.seq_len, type(model))
        return _cache_agrees(*short, padding=3) and _cache_agrees(*short) and _cache_agrees(*long)
    return False


@torch.no_grad()
def supports_sampled_softmax(model: nn.Module, settings: TrainingConfig) -> bool:
    """Return whether the head is a plain product and the loss a plain cross-entropy, as sampled softmax assumes."""
    if not isinstance(model, GPT):
        return False
    with torch.random.fork_rng(devices=[]), suppress(RuntimeError):  # an edited `project` may take another width
        noisy = _with_noise(model)
        hidden = 100 * torch.randn(8, model.head_weight.size(1))  # large, so that a cap on the logits shows
        linear = F.linear(hidden, noisy.head_weight[: model.vocab_size])
        logits = 5 * torch.randn(8, model.vocab_size)
        targets = torch.cat((logits[:4].argmax(dim=1), logits[4:].argmin(dim=1)))
        terms = objective.loss_terms(logits, targets, settings)
        is_plain = torch.allclose(terms["loss"], F.cross_entropy(logits, targets, reduction="none"), atol=1e-4)
        return len(terms) == 1 and is_plain and torch.allclose(noisy.project(hidden), linear, rtol=1e-4, atol=1e-2)
    return False


def _check_pass(model: nn.Module, length: int, is_packed: bool) -> None:
    """Change some tokens, and refuse the model if that moves logits which must not depend on them."""
    # Cut at an odd place, a power of two, and the last token, for chunked layers. Position 0 may be special too.
    cuts = {(2 * length // 3) | 1, 2 ** int(math.log2(max(length - 1, 1))), length - 1, 1 if length <= SHORT else 0}
    trials = [("looks ahead: it sees later tokens", slice(cut, None), slice(cut)) for cut in cuts if 0 < cut < length]
    positions = None
    if is_packed and length > 2:
        start = (length // 4) | 1  # of the second document
        positions = torch.cat((torch.arange(start), torch.arange(length - start)))
        trials.append(("carries state from one packed document into the next", slice(start), slice(start, None)))

    tokens = _random_tokens(model, length)
    logits = _logits(model, tokens, positions)
    if isinstance(model, LanguageModel) and length <= SHORT and not (model.training or is_packed):
        trained = LanguageModel.forward(model, tokens)[-1, :, :512]
        if _differs(logits, trained):
            raise UserError("Training never calls the model's `forward`. Move your edit to `decode` or `project`.")
    for fault, changed, watched in trials:
        if not _differs(logits[watched], _logits(model, _change(tokens, changed), positions)[watched]):
            continue
        # Rounding can flip a router's choice, but not twice. A model whose passes never agree cannot be judged.
        other = _random_tokens(model, length)
        first = _trace(model, other, positions, watched)
        again = _trace(model, other, positions, watched)
        moved = _trace(model, _change(other, changed), positions, watched)
        if _differs(first[-1][1], moved[-1][1]) and not _differs(first[-1][1], again[-1][1]):
            pairs = zip(first, moved, strict=False)
            culprit = next((name for (name, a), (_, b) in pairs if _differs(a, b)), first[-1][0])
            raise UserError(
                f"The model {fault}, so its losses would be wrong. That first happens in {culprit}, at a length of "
                f"{length}, in {'training' if model.training else 'evaluation'} mode. Mend that module. If it is "
                "meant to be so, set `causal = False` in the model's class."
            )


def _logits(model: nn.Module, tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Return the last row's first logits, (time, 512). Each pass starts from the same buffers and random state."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    inputs = (tokens,) if positions is None else (tokens, positions.repeat(len(tokens), 1))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return torch.func.functional_call(model, buffers, inputs)[-1, :, :512].clone()


def _trace(model: nn.Module, tokens: Tensor, positions: Tensor | None, span: slice) -> list[tuple[str, Tensor]]:
    """List a span of the activations that pass between modules, each with the module whose own code made it."""
    running = [type(model).__name__]
    trace = []

    def record(values: Any) -> None:
        for value in tree_leaves(values):
            if isinstance(value, Tensor) and value.ndim == 3 and value.shape[:2] == tokens.shape:
                trace.append((running[-1], value[-1, span].clone()))

    def enter(name: str, module: nn.Module, inputs: Any) -> None:
        record(inputs)
        running.append(f"{name} ({type(module).__name__})")

    def leave(module: nn.Module, inputs: Any, outputs: Any) -> None:
        record(outputs)
        running.pop()

    with ExitStack() as hooks:
        for name, module in list(model.named_modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        trace.append((running[0], _logits(model, tokens, positions)[span]))
    return trace


def _cache_agrees(model: LanguageModel, length: int, padding: int = 0) -> bool:
    """Say whether cached decoding, with left padding and reordered rows, gives the logits of a full pass."""
    tokens = _random_tokens(model, max(length - padding, 1))
    expected = model.eval()(tokens)
    tokens = F.pad(tokens, (padding, 0))
    length = tokens.size(1)
    positions = (torch.arange(length) - padding).clamp(min=0)
    cache = model.new_cache(length)
    ends = sorted(end for end in {6, 7, 9, length - 2, length - 1, length} if padding < end <= length)
    for start, end in pairwise([0, *ends]):
        given = positions[start:end].repeat(len(tokens), 1) if padding else None
        logits = model.project(model.decode(tokens[:, start:end], given, cache)[:, -1])
        if not (logits - expected[:, end - padding - 1]).abs().max() <= 10 * TOLERANCE * logits.std():
            return False
        rows = [1, 0, 1] if len(tokens) > 1 else [0]
        selected = model.select_cache(cache, rows)
        if selected:
            cache = selected
            tokens = tokens[rows]
            expected = expected[rows]
    return True


def _noisy_copies(model: nn.Module, seq_len: int, build: Callable[..., Any]) -> list[tuple[Any, int]]:
    """Make a copy for a short pass and one for a long pass, each with the length of its pass."""
    whole = _with_noise(model)
    short = (whole, min(seq_len, SHORT))
    longest = min(seq_len, LONGEST)
    affordable = 2 ** round(math.log2(1e8 / max(count_parameters(model), 1) ** (2 / 3)))  # 128 tokens at 1B
    if affordable < longest and isinstance(model, LanguageModel):
        with suppress(Exception):  # a fork's own settings may not fit so narrow a model
            shape = NARROW | {"n_layers": min(model.config.n_layers, 8)}
            narrow = build(model.config.model_copy(update=shape), 512)
            if set(map(type, narrow.modules())) == set(map(type, model.modules())):
                narrow = _with_noise(narrow)
                narrow(_random_tokens(narrow, min(longest, 256)))
                return [short, (narrow, longest)]
    return [short, (whole, min(longest, affordable))]


def _with_noise(model: nn.Module) -> Any:
    """Copy a model with noise for its trainable weights. Matrices of one shape are windows on the same memory."""
    torch.default_generator.manual_seed(0)
    parameters = list(model.parameters())
    noise: dict[torch.Size, Tensor] = {}
    weights = []
    for index, parameter in enumerate(parameters):
        shape = parameter.shape
        size = parameter.numel()
        if not parameter.requires_grad and parameter.is_cpu:  # it may be a mask
            weights.append(parameter.detach())
        elif parameter.ndim < 2:  # a range that suits gains, gates and decays
            weights.append(torch.empty(shape).uniform_(0.2, 0.8))
        elif parameter.ndim == 2 and size > 2**22:  # each row is the one before, shifted
            weights.append((torch.randn(sum(shape)) / math.sqrt(shape[1])).as_strided(shape, (1, 1)))
        else:
            if shape not in noise:
                period = torch.randn(65_537) / math.sqrt(shape[-1])
                noise[shape] = period.repeat((size + len(parameters)) // len(period) + 1)
            weights.append(noise[shape][index : index + size].view(shape))
    return copy_with_weights(model, weights)


class _CheapOps(TorchFunctionMode):
    """Turns dropout off, and makes a large linear layer cheap by taking its product at a low rank."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.dropout:
            return args[0]
        if function is F.linear and not kwargs and args[1].numel() > 2**18 and min(args[1].shape) > RANK:
            x, weight, *bias = args
            return F.linear(F.linear(x, weight[:RANK]) * math.sqrt(x.size(-1) / RANK), weight[:, :RANK], *bias)
        return function(*args, **(kwargs or {}))


def _random_tokens(model: nn.Module, length: int) -> Tensor:
    return torch.randint(min(256, getattr(model, "vocab_size", 256)), (2 if length <= SHORT else 1, length))


def _change(tokens: Tensor, span: slice) -> Tensor:
    """Put other tokens into this span of the last row."""
    changed = tokens.clone()
    changed[-1, span] = (tokens[-1, span] - 1).abs()
    return changed


def _differs(one: Tensor, other: Tensor) -> bool:
    one = one.float().nan_to_num(neginf=0)
    other = other.float().nan_to_num(neginf=0)
    return one.shape == other.shape and bool((one - other).abs().max() > TOLERANCE * one.std(correction=0))
