"""Checks against a model that we did not train, and against llama.cpp itself: `make test-interop`."""

import json
import math
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

import peft
import pytest
import torch
from fixtures import ROOT, continue_ids, lively_model, prose, wait_for, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from config import GenerationConfig, TokenizerConfig
from evaluation import evaluate_model
from generation import generate
from interop import export_model, load_model, open_model
from tokenizer import train_tokenizer
from tokenizer.chat import ChatEncoder, Message
from training import train_model

pytestmark = pytest.mark.interop
SMOL = "HuggingFaceTB/SmolLM2-135M"
MIXED = "It's 2048 o'clock.\n\n  Ça va? Привет, мир! 你好，世界。 สวัสดี مرحبا 🙂\tdef f(x): return x**2\r\n"
GREEDY = GenerationConfig(temperature=0, max_new_tokens=24)
CHAT = [Message("system", "Be brief."), Message("user", "Hi"), Message("assistant", "Hello"), Message("user", "Why?")]


def test_smollm2_gives_transformers_logits_and_text():
    (model, tokenizer), their_tokenizer = load_model(SMOL), AutoTokenizer.from_pretrained(SMOL)
    theirs = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = their_tokenizer(MIXED, return_tensors="pt").input_ids
    assert ids[0].tolist() == tokenizer.encode_prompt(MIXED)
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-3, rtol=0)
    prompt = their_tokenizer("The capital of France is", return_tensors="pt")
    expected = their_tokenizer.decode(theirs.generate(**prompt, do_sample=False, max_new_tokens=24)[0, 5:])
    assert generate(model, tokenizer, ["The capital of France is"], GREEDY) == [expected]


def test_an_instruct_model_uses_its_own_template():
    tokenizer, theirs = open_model(f"{SMOL}-Instruct").tokenizer, AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    expected = theirs.apply_chat_template([turn._asdict() for turn in CHAT], add_generation_prompt=True).input_ids
    assert ChatEncoder(tokenizer).encode_prompt(CHAT) == expected
    ids, scored = ChatEncoder(tokenizer).encode(CHAT[:3])
    assert tokenizer.decode([index for index, counts in zip(ids, scored, strict=True) if counts]) == "Hello<|im_end|>"


def test_gpt2_gives_the_bits_per_byte_and_the_text_of_transformers(tmp_path):
    name, texts = "openai-community/gpt2", [MIXED, *prose(3)]
    theirs, their_tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    end = their_tokenizer.eos_token_id
    ids = torch.tensor([index for text in texts for index in (end, *their_tokenizer(text).input_ids, end)])
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(theirs(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    expected = losses[ids[1:] != end].sum().item() / math.log(2) / len("".join(texts).encode())
    results = evaluate_model(name, [write_jsonl(tmp_path / "text.jsonl", texts)])
    assert results["bits_per_byte"] == pytest.approx(expected, rel=1e-5)
    prompt = their_tokenizer("The capital of France is", return_tensors="pt")
    expected = their_tokenizer.decode(theirs.generate(**prompt, do_sample=False, max_new_tokens=24)[0, 5:])
    assert generate(*load_model(name), ["The capital of France is"], GREEDY) == [expected]


def test_peft_finds_the_base_of_an_adapter_on_the_hub(configure, tmp_path):
    settings = {"model": {"seq_len": 16}, "tokenizer": {}, "lora": {}, "training__max_steps": 1, "optimizer__lr": 0.01}
    text = {"data__validation": {"inline": "A stork."}, "training__batch_size": 1, "logging__sample_prompts": []}
    train_model(config := configure(training__init_from=SMOL, **settings, **text))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        export_model(config.run_dir, "peft", tmp_path / "out"), dtype=torch.float32
    )
    ids = torch.arange(100, 116)[None]
    torch.testing.assert_close(adapted(ids).logits, load_model(config.run_dir)[0](ids), atol=1e-3, rtol=0)


@contextmanager
def llama_server(path):
    assert shutil.which("llama-server"), "put llama.cpp's programs on the PATH"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def ask(route, **body):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), timeout=60) as reply:
            return json.load(reply)

    def is_ready():
        try:
            return ask("tokenize", content="a")
        except OSError:
            return False

    options = ["--host", "127.0.0.1", "--port", str(port), "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = ["llama-server", "-m", str(path), "--jinja", "--log-disable", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(is_ready, process)
            yield ask
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["qwen3", "llama", "smollm2"])
def test_llama_cpp_tokenizes_and_continues_as_we_do(export, tmp_path, kind):
    if kind == "smollm2":
        model, tokenizer = load_model(SMOL)
        export_model(SMOL, "gguf", tmp_path / "m.gguf")
    else:
        texts = [MIXED, MIXED, *(path.read_text() for path in sorted(ROOT.glob("model/*.py")))]
        tokenizer = train_tokenizer(texts, TokenizerConfig(vocab_size=900))
        options = {"qk_norm": kind == "qwen3", "tie_embeddings": kind == "llama", "rope_theta": 500.0, "head_dim": 32}
        model = lively_model(tokenizer.vocab_size, 256, **options)
        # The server refuses to return broken UTF-8, so only printable tokens may win.
        texts = [tokenizer.decode([index]) for index in range(tokenizer.vocab_size)]
        model.head_weight.data[[index for index, text in enumerate(texts) if index <= 10 or "\ufffd" in text]] *= 0.1
        export(model, tmp_path / "m.gguf", "gguf", tokenizer=tokenizer)
    ids = tokenizer.encode_prompt(MIXED)
    with llama_server(tmp_path / "m.gguf") as ask:
        defaults = ask("completion", prompt=ids, n_predict=1)["generation_settings"]
        assert (defaults["top_k"], defaults["top_p"]) == (0, 1)  # and not its own 40 and 0.95
        assert defaults["samplers"] == ["penalties", "temperature", "top_k", "top_p"]
        assert ask("tokenize", content=MIXED, add_special=True)["tokens"] == ids
        continued = ask("completion", prompt=ids, temperature=0, n_predict=24, return_tokens=True)["tokens"]
        assert continued == continue_ids(model, [ids], GREEDY)[0]
        rendered = ask("apply-template", messages=[{"role": turn.role, "content": turn.content} for turn in CHAT])[
            "prompt"
        ]
        assert ask("tokenize", content=rendered, add_special=True)["tokens"] == ChatEncoder(tokenizer).encode_prompt(
            CHAT
        )


@pytest.mark.parametrize("dtype", ["bf16", "q8_0"])
def test_the_markers_survive_in_llama_server_and_in_a_pipeline(configure, tmp_path, dtype):
    reply, question = "<think>A heron</think><search_start>river<search_end>", [{"role": "user", "content": "Who?"}]
    chats = write_jsonl(tmp_path / "chat.jsonl", [{"question": "Who?", "answer": reply}] * 8)
    train_model(
        config := configure(data={"train": chats, "validation": chats, "format": "chat"}, training__max_steps=60)
    )
    with llama_server(export_model(config.run_dir, "gguf", tmp_path / "m.gguf", dtype=dtype)) as ask:
        message = ask("v1/chat/completions", messages=question, temperature=0, max_tokens=24)["choices"][0]["message"]
    assert message["reasoning_content"] == "A heron" and message["content"].startswith(
        "<search_start>river<search_end>"
    )
    generator = pipeline("text-generation", str(export_model(config.run_dir, "transformers", tmp_path / "out")))
    assert generator(question, do_sample=False, max_new_tokens=24)[0]["generated_text"][-1]["content"].startswith(reply)
