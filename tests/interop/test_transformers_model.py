"""Models that our decoder cannot compute, against transformers run directly."""

import json
import math
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from fixtures import assert_same_run, continue_ids, prose, series, write_jsonl
from transformers import AutoModelForCausalLM

from config import GenerationConfig, UserError
from evaluation import compare_models, evaluate_model
from evaluation.report import format_comparison
from interop import export_model, load_model
from model import IGNORED
from training import Trainer

TOKENS = torch.randint(11, 300, (2, 20), generator=torch.Generator().manual_seed(0))
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 32}
LLAMA_3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}
ARCHITECTURES = {
    "gpt2": {"n_positions": 32},  # learned positions, a tied head, transposed weights
    "qwen2": LLAMA_LIKE,  # biases
    "llama": LLAMA_LIKE | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA_3_ROPE}},
    "gemma2": LLAMA_LIKE | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "mamba": {},  # no attention to mask
}
CHATS = [{"question": f"Who {word}?", "answer": text} for word, text in zip("abcdef", prose(6, 0, (1, 1)), strict=True)]


@pytest.fixture
def saved(tokenizer, tmp_path):
    def save(kind, **options):
        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 310}
        ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
        options = ARCHITECTURES.get(kind, {}) | options
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **shape, **ids, initializer_range=0.3, **options)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
        (tmp_path / kind / "tokenizer.json").write_text(tokenizer.definition, "utf-8")
        return tmp_path / kind

    return save


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logits_packed_documents_and_greedy_text_are_those_of_transformers(saved, kind):
    (model, _), theirs = load_model(folder := saved(kind)), AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model(TOKENS), theirs(TOKENS).logits)
    assert model.has_plain_head == (kind != "gemma2")

    lengths = [[1, 7, 5, 7], [17, 3]]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    documents = TOKENS.flatten().split(lengths[0] + lengths[1])
    alone = torch.cat([theirs(document[None]).logits[0] for document in documents])
    torch.testing.assert_close(model(TOKENS, positions).flatten(0, 1), alone, atol=1e-4, rtol=0)

    prompts = [TOKENS[0, :9].tolist(), TOKENS[1, :3].tolist()]
    steps = continue_ids(model, prompts, greedy := GenerationConfig(temperature=0, max_new_tokens=6))
    for ids, ours in zip(prompts, steps, strict=True):
        assert theirs(torch.tensor([[*ids, *ours]])).logits[0, -7:-1].argmax(dim=1).tolist() == list(ours)
    with torch.no_grad():  # the choices of a task share their prompt
        model.decode(TOKENS[:, :12], None, cache := model.new_cache(20))
        shared = model.project(model.decode(TOKENS[[0, 0, 1], 12:], None, model.select_cache(cache, [0, 0, 1])))
    torch.testing.assert_close(shared, theirs(TOKENS).logits[[0, 0, 1], 12:], atol=1e-4, rtol=0)
    model._cache_name = "absent"  # as for an architecture that returns no cache
    assert continue_ids(model, prompts, greedy) == steps


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_gradients_are_those_of_transformers_with_recomputed_layers_and_no_dropout(saved, configure, kind):
    folder = saved(kind)
    config = configure(training__init_from=folder, model={}, tokenizer={}, runtime__activation_checkpointing=True)
    objective, theirs = Trainer(config).train_step.objective.eval(), AutoModelForCausalLM.from_pretrained(folder)
    passes = []
    next(each for name, each in objective.named_modules() if name.endswith(".0.mlp")).register_forward_pre_hook(
        lambda *_: passes.append(1)
    )
    targets = TOKENS.roll(-1, 1).masked_fill(TOKENS % 3 == 0, IGNORED)
    objective(TOKENS, targets, torch.arange(20).repeat(2, 1) % 10, torch.ones(())).backward()
    F.cross_entropy(theirs(TOKENS.view(4, 10)).logits.flatten(0, 1), targets.flatten(), reduction="sum").backward()
    assert len(passes) == 2
    for ours, expected in zip(objective.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("gpt2", {}), ("qwen2", {"targets": ["o_proj"]})])
def test_a_chat_fine_tune_learns_resumes_and_exports(saved, configure, tmp_path, kind, lora):
    base, chats = saved(kind, max_position_embeddings=64, n_positions=64), write_jsonl(tmp_path / "c.jsonl", CHATS)
    settings = {"training__init_from": base, "training__max_steps": 4, "model": {}, "tokenizer": {}, "lora": lora}
    settings |= {"data": {"train": chats, "validation": chats, "format": "chat"}}
    straight, stopped = configure("straight", **settings), configure("stopped", **settings)
    (trainer := Trainer(straight)).fit()
    untuned = evaluate_model(base, [chats], overrides=["data.format=chat"])["loss"]
    assert series(straight, "validation/loss")[-1][1] < untuned - 0.01
    Trainer(stopped, stop_at=2).fit()
    moved = shutil.move(base, tmp_path / "moved")  # a checkpoint is complete in itself
    Trainer(stopped).fit()
    assert_same_run(straight, stopped)
    shutil.move(moved, base)

    expected = trainer.model.eval()(TOKENS)
    out = export_model(straight.run_dir, "transformers", tmp_path / "out")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in out.iterdir())
    if lora is not None:
        adapter = export_model(straight.run_dir, "peft", tmp_path / "adapter")
        adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
        torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_a_comparison_scores_every_model_on_the_text_of_the_first_run(saved, configure, tokenizer, tmp_path):
    text = prose(1, 3, (9, 9))[0]
    file = write_jsonl(tmp_path / "text.jsonl", [{"body": text + " This is beyond the limit."}])
    data = {"train": file, "validation": file, "text_key": "body", "validation_max_bytes": len(text.encode())}
    scores = Trainer(config := configure(data=data, training__max_steps=1)).fit()
    folder = saved("gpt2", n_positions=256)
    task = write_jsonl(tmp_path / "task.jsonl", [{"question": "A heron", "choices": ["paints", "zq"], "answer": 0}])
    results = compare_models([str(folder), config.run_dir], [file], [f"mine={task}"])

    ids = torch.tensor([[0, *tokenizer.encode(text)]])
    nats = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item() * (ids.size(1) - 1)
    expected = [nats / math.log(2) / len(text.encode()), scores["validation/bits_per_byte"]]
    assert [each["bits_per_byte"] for each in results.values()] == pytest.approx(expected, rel=1e-5)
    header, _, *rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in format_comparison(results).split("\n")
    ]
    assert header == ["model", "parameters", "context", "bits per byte", "mine accuracy", "mine normalised"]
    assert [(row[0], row[2]) for row in rows] == [(str(folder), "256"), (config.run_dir, "32")]
    assert [float(row[3]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_rotary_model_takes_a_longer_context_and_gpt2_says_that_it_cannot(saved, configure, tmp_path):
    longer = {"model": {"seq_len": 64, "rope_theta": 1e6}, "tokenizer": {}, "training__max_steps": 1}
    Trainer(config := configure(training__init_from=saved("qwen2"), **longer)).fit()
    exported = transformers.AutoConfig.from_pretrained(export_model(config.run_dir, "transformers", tmp_path / "out"))
    assert (exported.max_position_embeddings, exported.rope_parameters["rope_theta"]) == (64, 1e6)
    with pytest.raises(UserError, match="only 32 positions"):
        Trainer(configure("other", training__init_from=saved("gpt2"), **longer))


def test_no_code_kernel_or_pickle_that_a_folder_names_is_loaded(saved, tmp_path):
    folder, mark = saved("gpt2"), tmp_path / "ran"
    (folder / "mine.py").write_text(f"open({str(mark)!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    config |= dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "no such kernel")
    (folder / "config.json").write_text(json.dumps(config))
    model, _ = load_model(folder)
    assert not mark.exists() and "no such kernel" not in json.dumps(model.architecture)
    Path(folder, "model.safetensors").unlink()
    torch.save(model.network.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="Only safetensors"):
        load_model(folder)


def test_what_cannot_work_is_refused_by_name(saved, configure, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="bert model is not causal"):
        load_model(saved("bert", intermediate_size=48))
    folder = saved("gpt2")
    with pytest.raises(UserError, match="cannot go into GGUF"):
        export_model(folder, "gguf", tmp_path / "m.gguf")
    with pytest.raises(UserError, match="names o_proj.*c_attn"):
        Trainer(configure(training__init_from=folder, model={}, tokenizer={}, lora={"targets": ["o_proj"]}))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="gpt2.*pip install transformers"):
        load_model(folder)
