"""What the export of a fine-tune keeps of its base, and whether a base that has never seen a chat learns one."""

import json

import gguf
import peft
import pytest
import tokenizers
import torch
from fixtures import write_jsonl
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, pipeline

from interop import export_model, load_model, open_model, save_model
from training import Trainer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TOKENS = torch.arange(282, 302)[None]


@pytest.fixture
def tune(configure, tokenizer, tmp_path):
    """Fine-tunes a random base whose files do not list the template's last token as a stop."""

    def train(kind="llama", tied=False, **changes):
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        shape |= {"num_key_value_heads": 2, "max_position_embeddings": 128, "tie_word_embeddings": tied}
        config = AutoConfig.for_model(kind, **shape, vocab_size=302, bos_token_id=0, eos_token_id=1)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        model.generation_config = GenerationConfig(do_sample=True, temperature=0.25, top_k=20, eos_token_id=1)
        model.save_pretrained(base := tmp_path / "base")
        backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
        backend.add_special_tokens(["<turn>", "<done>"])
        backend.save(str(base / "tokenizer.json"))
        (base / "chat_template.jinja").write_text(TEMPLATE)
        chats = write_jsonl(tmp_path / "chat.jsonl", [{"question": "Who?", "answer": "A heron"}] * 8)
        settings = {"data": {"train": chats, "validation": chats, "format": "chat"}, "training__init_from": base}
        settings |= {"model": {"seq_len": 48}, "tokenizer": {}, "generation": {}, "training__log_every": 50}
        trainer = Trainer(configure(**settings, **changes))
        trainer.fit()
        return trainer

    return train


def test_exports_keep_the_context_the_sampling_and_the_end_of_a_turn(tune, tmp_path):
    run = tune(training__max_steps=1).config.run_dir
    out = export_model(run, "transformers", tmp_path / "out")
    theirs = AutoModelForCausalLM.from_pretrained(out)
    assert theirs.config.max_position_embeddings == 128 and theirs.generation_config.eos_token_id == [1, 301]
    assert (theirs.generation_config.temperature, theirs.generation_config.top_k) == (0.25, 20)
    assert json.loads((out / "tokenizer_config.json").read_text())["model_max_length"] == 128
    fields = gguf.GGUFReader(export_model(run, "gguf", tmp_path / "m.gguf")).fields
    names = ("llama.context_length", "general.sampling.temp", "tokenizer.ggml.eot_token_id")
    assert [fields[name].contents() for name in names] == [128, 0.25, 301]
    saved = open_model(save_model(*load_model(run), tmp_path / "saved"))
    assert saved.is_chat and saved.trained_context == 128 and open_model(out).is_chat


@pytest.mark.parametrize(("kind", "tied"), [("llama", False), ("qwen2", False), ("qwen2", True)])
def test_lora_teaches_an_imported_base_to_end_its_turn(tune, tmp_path, kind, tied):
    trainer = tune(kind, tied, lora={}, training__max_steps=3 if tied else 30, optimizer__lr=0.02)
    expected = trainer.model.eval()(TOKENS)
    assert (trainer.model.state_dict().keys() - load_model(tmp_path / "base")[0].state_dict().keys()) == {
        name for name in trainer.model.state_dict() if ".lora_" in name
    }
    adapter = export_model(trainer.config.run_dir, "peft", tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), adapter)
    torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(load_model(trainer.config.run_dir)[0](TOKENS), expected, atol=1e-4, rtol=0)
    if not tied:  # a random table that is frozen cannot write words
        generator = pipeline(
            "text-generation", str(export_model(trainer.config.run_dir, "transformers", tmp_path / "out"))
        )
        (result,) = generator([{"role": "user", "content": "Who?"}], do_sample=False, max_new_tokens=20)
        assert result["generated_text"][-1]["content"] == "A heron"


def test_a_base_model_is_no_chat_model_in_a_new_export_or_an_older_one(trained_run, tmp_path):
    out = export_model(trained_run, "transformers", tmp_path / "out")
    assert not open_model(trained_run).is_chat and not open_model(out).is_chat
    generation = json.loads((out / "generation_config.json").read_text())
    del generation["firstlight_is_chat"]
    (out / "generation_config.json").write_text(json.dumps(generation))
    assert not open_model(out).is_chat
    (out / "README.md").write_text('print(generator([{"role": "user", "content": "Hello!"}]))')
    assert open_model(out).is_chat
