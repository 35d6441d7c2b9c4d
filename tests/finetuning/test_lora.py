"""LoRA on a model that we pretrained, which has never seen the chat tokens."""

import peft
import pytest
import torch
from fixtures import TWO_RANKS, assert_same_run, needs_torchrun, run, series, settings_file, write_jsonl
from transformers import AutoModelForCausalLM

from config import GenerationConfig
from generation import Chat
from interop import export_model, load_model
from training import Trainer

TOKENS = torch.arange(40).view(2, 20)
REPLIES = {"Who?": "<think>Nobody</think>A heron", "Find it": "<search_start>the river<search_end>"}


@pytest.fixture
def tune(configure, trained_run, tmp_path):
    chats = write_jsonl(tmp_path / "chat.jsonl", [{"question": key, "answer": REPLIES[key]} for key in REPLIES] * 8)
    data = {"train": chats, "validation": chats, "format": "chat"}
    settings = {"data": data, "lora": {}, "model": {}, "tokenizer": {}, "training__init_from": trained_run}
    return lambda name="tuned", **changes: configure(name, **settings | changes)


def test_the_chat_tokens_are_learned_and_other_embeddings_stay(tune, trained_run):
    Trainer(config := tune(training__max_steps=120)).fit()
    (model, tokenizer), (base, _) = load_model(config.run_dir), load_model(trained_run)
    greedy = GenerationConfig(temperature=0, max_new_tokens=16)
    assert {question: Chat(model, tokenizer, greedy).reply(question) for question in REPLIES} == REPLIES
    changed = (model.embedding.weight != base.embedding.weight).any(dim=1).nonzero()[:, 0].tolist()
    assert tokenizer.decode(changed) == "<user><ai><search_start><think></think>"  # nothing follows <search_end>


@pytest.mark.parametrize("kind", ["stock", "tied", "speedrun"])
def test_a_resume_is_exact_and_peft_gives_the_trained_logits(tune, configure, tmp_path, kind):
    model = {
        "model__tie_embeddings": kind == "tied",
        "model__variant": "speedrun" if kind == "speedrun" else "standard",
    }
    Trainer(base := configure("base", training__max_steps=2, **model)).fit()
    exported = export_model(base.run_dir, "transformers", tmp_path / "exported")
    settings = {"training__init_from": exported, "training__max_steps": 3, "optimizer__lr": 0.05}
    (trainer := Trainer(config := tune(**settings))).fit()
    if kind == "stock":
        Trainer(stopped := tune("stopped", **settings), stop_at=1).fit()
        Trainer(stopped).fit()
        assert_same_run(config, stopped)
    expected = trainer.model.eval()(TOKENS)
    torch.testing.assert_close(load_model(config.run_dir)[0](TOKENS), expected, atol=1e-4, rtol=0)
    theirs = AutoModelForCausalLM.from_pretrained(exported, trust_remote_code=kind == "speedrun")
    adapted = peft.PeftModel.from_pretrained(theirs, export_model(config.run_dir, "peft", tmp_path / "adapter"))
    torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_the_optimizer_has_the_adapters_alone_under_their_stored_names(tune):
    trainer = Trainer(tune())
    names = {name for group in trainer.train_step.optimizer.param_groups for name in group["param_names"]}
    assert {"embedding.lora_rows", "head.lora_A.weight", "blocks.0.attention.q_proj.lora_B.weight"} <= names
    assert names == {name for name in trainer.model.state_dict() if ".lora_" in name} - {"embedding.lora_ids"}


@needs_torchrun
def test_two_sharded_ranks_train_the_rows_of_a_tied_table_as_one_rank_does(tune, configure):
    Trainer(base := configure("base", training__max_steps=2, model__tie_embeddings=True)).fit()
    settings = {"training__init_from": base.run_dir, "training__max_steps": 3}
    Trainer(alone := tune("alone", **settings)).fit()
    run(*TWO_RANKS, "train.py", "--config", settings_file(sharded := tune(**settings, runtime__strategy="fsdp")))
    assert dict(series(sharded)) == pytest.approx(dict(series(alone)), rel=1e-4)
    torch.testing.assert_close(*(load_model(each.run_dir)[0](TOKENS) for each in (alone, sharded)), atol=1e-3, rtol=0)


def test_adapted_blocks_share_one_compiled_graph(tune):
    model, graphs = Trainer(tune()).model, []
    torch.compiler.reset()
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    model(TOKENS).sum().backward()
    assert len(graphs) == 1 and all(block.attention.q_proj.lora_B.weight.grad.any() for block in model.blocks)


def test_a_run_that_starts_from_a_lora_run_merges_its_adapters_and_adds_new_ones(tune):
    Trainer(first := tune(training__max_steps=3, optimizer__lr=0.05)).fit()
    for lora in ({"rank": 2}, None):
        model = Trainer(tune(f"second-{bool(lora)}", training__init_from=first.run_dir, lora=lora)).model.eval()
        torch.testing.assert_close(model(TOKENS), load_model(first.run_dir)[0](TOKENS))
