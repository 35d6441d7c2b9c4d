import json
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from fixtures import continue_ids, lively_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from config import GenerationConfig, UserError
from interop import export_model, load_model, save_model
from model import GPT
from model.interface import training_only
from training import train_model

TOKENS = torch.randint(300, (2, 20), generator=torch.Generator().manual_seed(0))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("qk_norm", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"tie_embeddings": True, "kv_head": 1}, {"head_dim": 16, "kv_head": 4}], ids=str
)
def test_an_export_gives_our_logits_and_comes_back_unchanged(tokenizer, export, tmp_path, qk_norm, options):
    model = lively_model(qk_norm=qk_norm, rope_theta=500.0, norm_eps=1e-2, dropout=0.1, **options)
    export(model, out := tmp_path / "out")
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits, model(TOKENS), atol=1e-4, rtol=0
    )
    imported, imported_tokenizer = load_model(out)
    torch.testing.assert_close(imported.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(imported(TOKENS), model(TOKENS)) and imported_tokenizer.fingerprint == tokenizer.fingerprint
    edit_config(out, rope_theta=10_000.0, rope_parameters={"rope_type": "default", "rope_theta": 10_000.0})
    assert (AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits - model(TOKENS)).abs().max() > 0.01


def test_the_auto_classes_give_our_ids_and_our_greedy_text(trained_run, tmp_path):
    out = export_model(trained_run, "transformers", tmp_path / "out")
    (model, tokenizer), theirs = load_model(trained_run), AutoTokenizer.from_pretrained(out)
    text = " The miller , e\u0301 สวัสดี 🙂\r\n12"
    assert theirs(text).input_ids == tokenizer.encode_prompt(text)
    assert theirs.decode(theirs(text).input_ids, skip_special_tokens=True) == text
    prompt = theirs("A heron", return_tensors="pt")
    continued = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, do_sample=False, max_new_tokens=10)
    (ours,) = continue_ids(model, prompt.input_ids.tolist(), GenerationConfig(temperature=0, max_new_tokens=10))
    assert continued[0, -10:].tolist() == ours
    with pytest.raises(UserError, match="exists already"):
        export_model(trained_run, "transformers", out)


@pytest.fixture
def foreign(tokenizer, tmp_path):
    """Saves a model that transformers made itself, in bf16 and in shards."""

    def make(kind, **options):
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
        shape["max_position_embeddings"] = 64  # since loading checks the model on its whole context
        config = transformers.AutoConfig.for_model(
            kind, **shape, num_key_value_heads=2, vocab_size=310, initializer_range=0.3, eos_token_id=1, **options
        )
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / kind, max_shard_size="20KB")
        (tmp_path / kind / "tokenizer.json").write_text(tokenizer.definition)
        return tmp_path / kind

    return make


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"tie_word_embeddings": True}), ("qwen3", {}), ("mistral", {"sliding_window": None})],
)
def test_an_import_gives_transformers_logits_and_trains(foreign, configure, kind, options):
    folder = foreign(kind, **options)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits
    torch.testing.assert_close(load_model(folder)[0](TOKENS), expected, atol=1e-4, rtol=0)
    config = configure(training__init_from=folder, model={"seq_len": 32}, tokenizer={}, training__max_steps=2)
    assert train_model(config)["step"] == 2 and load_model(config.run_dir)[0].vocab_size == 310


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of", "auto_map": {"AutoConfig": "mine.Config"}}, "unheard_of"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"attention_bias": True}, "k_proj.bias is missing"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"num_hidden_layers": 1}, "layers.1"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(foreign, changes, message):
    edit_config(folder := foreign("llama"), **changes)
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_what_cannot_be_exported_is_refused_by_name(export, tmp_path):
    with pytest.raises(UserError, match="model.d_model"):
        export(lively_model(qk_norm=False, q_head=6, head_dim=8), tmp_path / "out")


def test_gguf_holds_the_weights_and_the_vocabulary(export, tmp_path, monkeypatch):
    model = lively_model(rope_theta=500.0)
    export(model, tmp_path / "m.gguf", "gguf")
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    weights = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    assert len(weights) == len(model.state_dict()) and torch.equal(weights["output.weight"], model.head.weight[:300])
    assert reader.fields["qwen3.rope.freq_base"].contents() == 500
    assert reader.fields["tokenizer.ggml.tokens"].contents()[6] == "<ai>"
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install gguf"):
        export(model, tmp_path / "other.gguf", "gguf")


def test_a_model_that_is_stock_without_what_only_training_uses_is_exported_as_stock(export, tmp_path, monkeypatch):
    construct = GPT.__init__

    def with_second_head(self, config, vocab_size):
        construct(self, config, vocab_size)
        self.second = training_only(torch.nn.Linear(config.d_model, config.d_model))

    monkeypatch.setattr(GPT, "__init__", with_second_head)
    theirs = AutoModelForCausalLM.from_pretrained(export(model := lively_model(), tmp_path / "out"))
    assert theirs.config.model_type == "qwen3"
    torch.testing.assert_close(theirs(TOKENS).logits, model(TOKENS), atol=1e-4, rtol=0)
    assert torch.equal(load_model(tmp_path / "out")[0](TOKENS), model(TOKENS))
    assert len(gguf.GGUFReader(export(model, tmp_path / "m.gguf", "gguf")).tensors) == len(theirs.state_dict())

    # The mark is not taken on trust.
    decode = GPT.decode
    monkeypatch.setattr(GPT, "decode", lambda self, *inputs: decode(self, *inputs) + self.second.bias)
    with pytest.raises(UserError, match="cannot go into GGUF"):
        export(model, tmp_path / "other.gguf", "gguf")


def test_the_export_of_a_model_with_a_pointer_gives_our_probabilities(tokenizer, tmp_path):
    model = lively_model(variant="speedrun")
    out = save_model(model, tokenizer, tmp_path / "out")
    theirs = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    tokens = TOKENS[:, :10].repeat(1, 2)
    expected = model(tokens).softmax(-1)
    assert (expected - model.project(model.head_input(model.decode(tokens))).softmax(-1)).abs().max() > 1e-3
    torch.testing.assert_close(theirs(tokens).logits.softmax(-1), expected, atol=1e-5, rtol=0)
    mask = (torch.arange(23) >= 3).long().repeat(2, 1)
    padded = theirs(torch.nn.functional.pad(tokens, (3, 0), value=2), attention_mask=mask).logits[:, 3:]
    torch.testing.assert_close(padded.softmax(-1), expected, atol=1e-5, rtol=0)
    assert torch.equal(load_model(out)[0](tokens), model(tokens))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_weights_that_are_not_finite_are_refused(tokenizer, export, tmp_path, value):
    model = lively_model()
    model.norm.weight.data[3] = value
    with pytest.raises(UserError, match="NaN or infinite values in norm.weight"):
        save_model(model, tokenizer, tmp_path / "out")
    with pytest.raises(UserError, match="NaN or infinite"):
        export(model, tmp_path / "m.gguf", "gguf")
    assert not any(tmp_path.iterdir())


def test_a_loaded_model_knows_whether_its_cache_is_exact(trained_run, monkeypatch):
    assert load_model(trained_run)[0].cache_is_exact
    decode = GPT.decode
    monkeypatch.setattr(GPT, "decode", lambda self, tokens, positions=None, cache=None: decode(self, tokens, positions))
    assert not load_model(trained_run)[0].cache_is_exact


def test_milestones_are_exported(configure):
    train_model(
        config := configure(training__checkpoint_percent=50, training__export_milestones=["transformers", "gguf"])
    )
    exports = sorted(path.name for path in Path(config.run_dir, "exports").iterdir())
    assert exports == ["step-00000006", "step-00000006.gguf", "step-00000012", "step-00000012.gguf"]
