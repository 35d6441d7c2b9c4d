"""What makes an export fit to publish: its card, its size, and markers that other programs show."""

import os
import shutil
import stat
import sys
from functools import partial
from pathlib import Path

import gguf
import pytest
import torch
from fixtures import lively_model, prose, series, write_jsonl
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from config import GenerationConfig, RunError, UserError
from interop import export_model, load_model, open_model
from training import train_model

MARKED = "<think>hm</think>yes<search_start>q<search_end>"


def test_the_card_describes_the_exported_step_and_names_no_folder(configure, trained_run, tmp_path):
    (tmp_path / "secret").mkdir()
    sources = [write_jsonl(tmp_path / "secret/my`[a](b).jsonl", prose(30)), {"inline": "A secret heron."}]
    every = {"training__validate_every": 2, "training__checkpoint_every": 2, "training__max_steps": 4}
    train_model(config := configure(training__init_from=trained_run, data__train=sources, **every))
    checkpoint = Path(config.run_dir, "checkpoints/step-00000002")
    out = export_model(checkpoint, "transformers", tmp_path / "out")
    card = ModelCard.load(out / "README.md")
    assert card.data.pipeline_tag == "text-generation" and card.data.base_model is None
    assert "- Training data: `my [a](b).jsonl`, inline text\n" in card.text
    tokens = f"- Tokens: {dict(series(config, 'train/tokens'))[2]}\n"
    assert tokens in card.text and "2 layers, 32 wide" in card.text
    assert f"- `validation/loss`: {dict(series(config, 'validation/loss'))[2]:.4f} at step 2\n" in card.text
    assert "(loss.png)" in card.text and (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    for private in ("secret", tmp_path.parent.name, trained_run.parent.name):
        assert not any(private.encode() in file.read_bytes() for file in out.iterdir())

    alone = export_model(shutil.copytree(checkpoint, tmp_path / "run/copy/step"), "transformers", tmp_path / "alone")
    assert tokens in (text := (alone / "README.md").read_text("utf-8")) and "loss.png" not in text


@pytest.mark.parametrize(("dtype", "expected"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_stores_the_rounded_weights(export, tmp_path, dtype, expected):
    model = lively_model()
    export(model, out := tmp_path / "out", dtype=dtype)
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {expected}
    assert AutoModelForCausalLM.from_pretrained(out).dtype == expected
    assert torch.equal(load_model(out)[0].head.weight[:300], model.head.weight[:300].to(expected).float())


@pytest.mark.parametrize(
    ("dtype", "kinds", "error"),
    [("fp16", ("F16", "F16"), 2**-11), ("bf16", ("BF16", "BF16"), 2**-8), ("q8_0", ("Q8_0", "F16"), 1 / 200)],
)
def test_gguf_in_fewer_bits_keeps_the_norms(export, tmp_path, dtype, kinds, error):
    model = lively_model(d_ff=48)
    export(model, tmp_path / "m.gguf", "gguf", dtype=dtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    found = [tensors[f"{name}.weight"].tensor_type.name for name in ("output", "blk.0.ffn_down", "output_norm")]
    assert found == [*kinds, "F32"]
    head, stored = model.head.weight[:300], tensors["output.weight"]
    restored = torch.tensor(gguf.quants.dequantize(stored.data, stored.tensor_type))
    assert (restored - head).abs().max() <= error * head.abs().max()


def test_a_type_that_cannot_hold_the_weights_is_refused(export, trained_run, tmp_path):
    model = lively_model()
    model.embedding.weight.data[20, 0] = 1e5
    for format in ("transformers", "gguf"):
        with pytest.raises(UserError, match="beyond the range of fp16"):
            export(model, tmp_path / format, format, "fp16")
    with pytest.raises(UserError, match="q8_0 is for --format gguf"):
        export_model(trained_run, "transformers", tmp_path / "out", dtype="q8_0")


def test_other_programs_show_the_markers_and_we_still_read_their_spelling_as_text(tokenizer, export, tmp_path):
    out = export(lively_model(), tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(out)
    assert theirs.decode(theirs(f"<ai>{MARKED}</s>").input_ids, skip_special_tokens=True) == MARKED
    for ours in (tokenizer, load_model(out)[1]):
        assert not set(ours.encode(MARKED)) & set(tokenizer.special_ids.values())

    export(lively_model(), tmp_path / "m.gguf", "gguf")
    kinds = gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.token_type"].contents()
    shown = [index for index, kind in enumerate(kinds) if kind == gguf.TokenType.USER_DEFINED]
    assert tokenizer.decode(shown) == "<search_start><search_end><think></think>"


def test_exports_have_the_sampling_settings_and_only_firstlight_reads_the_length(export, tmp_path):
    settings = GenerationConfig(temperature=0.5, top_k=7, top_p=0.75, repetition_penalty=1.25, max_new_tokens=3)
    out = export(lively_model(), tmp_path / "out", generation=settings)
    theirs = AutoModelForCausalLM.from_pretrained(out)
    assert theirs.generate(torch.tensor([[0, 40]]), max_length=12, eos_token_id=None).shape == (1, 12)
    assert theirs.generation_config.top_k == 7 and open_model(out).generation == settings
    fields = gguf.GGUFReader(export(lively_model(), tmp_path / "m.gguf", "gguf", generation=settings)).fields
    keys = gguf.Keys.General
    names = (keys.SAMPLING_TEMP, keys.SAMPLING_TOP_K, keys.SAMPLING_TOP_P, keys.SAMPLING_PENALTY_REPEAT)
    assert [fields[name].contents() for name in names] == [0.5, 7, 0.75, 1.25]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no umask")
@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o027, 0o640)])
def test_checkpoints_and_exports_follow_the_umask(configure, trained_run, tmp_path, request, umask, mode):
    request.addfinalizer(partial(os.umask, os.umask(umask)))
    base = export_model(trained_run, "transformers", tmp_path / "out")
    train_model(config := configure(training__init_from=base, training__max_steps=1, lora={}))
    for format in ("peft", "gguf"):
        export_model(config.run_dir, format, tmp_path / f"out.{format}")
    files = [*tmp_path.rglob("*.safetensors"), tmp_path / "out.gguf"]
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [mode] * 5


@pytest.mark.parametrize(("format", "room"), [("transformers", 0.5), ("gguf", 0.5), ("gguf", 0.9999)])
def test_an_export_that_does_not_fit_is_one_error_and_leaves_nothing(export, tmp_path, format, room):
    resource, model = pytest.importorskip("resource"), lively_model(tie_embeddings=True)
    size = (whole := export(model, tmp_path / "whole.gguf", "gguf")).stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match="Cannot write .*out.*free some space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(size * room), limits[1]))
        try:
            export(model, tmp_path / "out", format)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [whole]
