import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from fixtures import lively_model, prose

from config import GenerationConfig, ModelConfig
from evaluation.items import Item
from evaluation.likelihood import encode_item, predict, score_requests
from evaluation.scoring import Scorer
from interop.transformers_model import TransformersModel
from model import build_model

CHOICES = ["paints", "follows the river", "forgets seven apples and a green door"]
ITEMS = [Item([text], CHOICES[: 2 + n % 2]) for n, text in enumerate(prose(9, sentences=(1, 9)))]
ITEMS += [Item([""], CHOICES), Item(["Nobody " * 99], CHOICES), Item([ITEMS[0].contexts[0]], ["paints"])]
THEIRS = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": 1}
ARCHITECTURES = {
    "gpt2": {"n_positions": 96, "bos_token_id": 0},
    "gemma2": {"sliding_window": 8, "head_dim": 8, "intermediate_size": 32, "num_key_value_heads": 2},
    "mamba": {"state_size": 4},
}


def scored_texts(tokenizer, item):
    return [tokenizer.decode(ids[-scored:].tolist()) for ids, scored in encode_item(tokenizer, item, 32)]


def test_which_tokens_are_scored(tokenizer):
    assert scored_texts(tokenizer, Item(["A heron"], ["paints"])) == [" paints"]
    assert scored_texts(tokenizer, Item([""], ["My aunt"])) == [" My aunt"]
    assert scored_texts(tokenizer, Item(["Nobody " * 30], ["follows the river"])) == ["  follows the river"]
    assert scored_texts(tokenizer, Item(["A th"], ["e", "!"], delimiter="")) == [" the", " th!"]  # from the same place


def make_model(kind):
    if kind in ARCHITECTURES:
        pytest.importorskip("transformers")
        model = TransformersModel(ModelConfig(seq_len=96), {"model_type": kind, **THEIRS, **ARCHITECTURES[kind]})
    elif kind == "speedrun":
        shape = {"d_model": 32, "n_layers": 2, "q_head": 4, "kv_head": 2, "d_ff": 64}
        model = build_model(ModelConfig(seq_len=96, variant="speedrun", **shape), 300)
    else:
        return lively_model(seq_len=96)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    "kind", ["standard", "speedrun", "inexact cache", "cache that cannot be copied", *ARCHITECTURES]
)
@torch.no_grad()
def test_shared_and_batched_likelihoods_equal_single_ones(tokenizer, kind):
    model = make_model(kind)
    reference = copy.deepcopy(model)
    if kind == "inexact cache":
        model.cache_is_exact = False
        model.new_cache = None
    if kind == "cache that cannot be copied":
        model.select_cache = lambda cache, rows: []
    groups = [encode_item(tokenizer, item, 96) for item in ITEMS]
    for group, results in zip(groups, score_requests(model, groups, 400, ""), strict=True):
        for (ids, scored), result in zip(group, results, strict=True):
            ids = torch.tensor(ids).long()
            each = reference(ids[None, :-1])[0].double().log_softmax(1)[range(len(ids) - 1), ids[1:]]
            assert -result[0] == pytest.approx(each[-scored:].sum().item(), rel=1e-4)


@torch.no_grad()
def test_a_prompt_is_read_once_for_all_its_choices(tokenizer):
    model, read = lively_model(seq_len=512), []
    model.embedding.register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))
    groups = [encode_item(tokenizer, Item([text], [*CHOICES, "a"]), 512) for text in prose(8, sentences=(15, 25))]
    score_requests(model, groups, 2048, "")
    assert sum(read) < 0.45 * sum(len(request.ids) for group in groups for request in group)


def test_accuracy_its_normalisation_and_its_error(tokenizer, monkeypatch):
    results = [[[1.0, 1], [2.0, 1]]] * 4
    monkeypatch.setattr("evaluation.likelihood.score_requests", lambda *_: results)
    scores = Scorer(lively_model(), tokenizer, GenerationConfig()).score(
        "", [Item(["q"], ["a", "bbb"], answer) for answer in (0, 0, 0, 1)]
    )
    assert (scores["accuracy"], scores["normalized_accuracy"], scores["standard_error"]) == (0.75, 0.25, 0.25)


def test_a_rank_scores_only_its_own_items(tokenizer):
    scorer = Scorer(lively_model(seq_len=96), tokenizer, GenerationConfig())
    parts = [predict(scorer.model, tokenizer, 2048, "", ITEMS[rank::3]) for rank in range(3)]

    def all_gather(mine):
        assert mine == parts[1]
        return parts

    second = replace(scorer, world=SimpleNamespace(rank=1, size=3, all_gather=all_gather))
    assert second.score("", ITEMS) == scorer.score("", ITEMS)
