"""Writes a GGUF file for llama.cpp, whose own converter refuses any newly trained vocabulary."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from checkpoint.stored_model import StoredModel
from config import UserError, import_extra
from interop.names import is_stock, stock_weights
from interop.to_transformers import VISIBLE_MARKERS
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder
from tokenizer.learning import QWEN2_PATTERN, SPLIT_PATTERN

# llama.cpp splits text by patterns that it has built in, and a file can only name one of them.
BUILT_IN_SPLITS = {
    (SPLIT_PATTERN, "bytes"): "qwen35",
    (QWEN2_PATTERN, "bytes"): "qwen2",
    ("bytes and GPT-2's pattern",): "gpt-2",
    ("single digits", "bytes and GPT-2's pattern"): "smollm",
}
FILE_TYPES = {"fp32": "ALL_F32", "fp16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}


def write_gguf(model: Any, stored: StoredModel, path: Path, dtype: str) -> None:
    """Write the settings, the vocabulary and the weights into one file."""
    gguf = check_gguf(model)
    shape = stored.shape
    architecture = gguf.MODEL_ARCH.QWEN3 if shape.qk_norm else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(stored.trained_context)
    writer.add_embedding_length(shape.d_model)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.feed_forward_width)
    writer.add_head_count(shape.q_head)
    writer.add_head_count_kv(shape.kv_head)
    writer.add_key_length(shape.head_width)
    writer.add_value_length(shape.head_width)
    writer.add_rope_dimension_count(shape.head_width)
    writer.add_rope_freq_base(shape.rotary_base)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_string("general.sampling.sequence", "penalties;temperature;top_k;top_p")  # our order, and no others
    writer.add_float32("general.sampling.penalty_repeat", stored.generation.repetition_penalty)
    writer.add_int32("general.sampling.penalty_last_n", stored.trained_context)
    writer.add_float32("general.sampling.temp", stored.generation.temperature)
    writer.add_int32("general.sampling.top_k", stored.generation.top_k or 0)
    writer.add_float32("general.sampling.top_p", stored.generation.top_p)
    _add_vocabulary(writer, stored, gguf.TokenType)
    names = gguf.get_tensor_name_map(architecture, shape.n_layers)
    for name, weight in stock_weights(model).items():
        if not shape.qk_norm and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's Llama rotates neighbours in a head, where its Qwen3, like us, pairs the two halves.
            weight = weight.unflatten(0, (-1, 2, shape.head_width // 2)).transpose(1, 2).flatten(0, 2)
        kind = "F32" if weight.ndim == 1 else FILE_TYPES[dtype].partition("_")[2]  # llama.cpp needs the norms in fp32
        if kind == "Q8_0" and weight.size(1) % 32:  # each 32 weights of a row share one scale
            kind = "F16"
        raw_dtype = gguf.GGMLQuantizationType[kind]
        values = gguf.quants.quantize(weight.numpy(), raw_dtype)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=raw_dtype)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        size = writer.fout[0].tell()
    if path.stat().st_size < size:  # numpy does not report that the end of an array has not been written
        raise OSError("the file was cut short")


def check_gguf(model: Any) -> Any:
    """Return the gguf package, and refuse a model that llama.cpp would not compute as we do."""
    if not is_stock(model):
        raise UserError("This model cannot go into GGUF, since it is not a stock Qwen3 or Llama in our own decoder.")
    return import_extra("gguf", "Exporting to GGUF")


def split_name(tokenizer: Tokenizer) -> str:
    """Return what llama.cpp calls this tokenizer's way to split text, and refuse one that it does not know."""
    content = json.loads(tokenizer.definition)
    splitter = content["pre_tokenizer"] or {}
    steps = tuple(map(_describe_split, splitter.get("pretokenizers", [splitter])))
    # Qwen3's own file has an NFC normalizer, which llama.cpp leaves out for it too.
    is_plain = content["model"]["type"] == "BPE" and content["normalizer"] in (None, {"type": "NFC"})
    if not is_plain or steps not in BUILT_IN_SPLITS:
        raise UserError("This tokenizer cannot go into GGUF, since llama.cpp would split text differently.")
    return BUILT_IN_SPLITS[steps]


def _describe_split(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "bytes and GPT-2's pattern" if step["use_regex"] else "bytes"
    if step.get("type") == "Split" and step["behavior"] == "Isolated":
        return step["pattern"].get("Regex", "")
    return "single digits" if step.get("individual_digits") else str(step.get("type"))


def _add_vocabulary(writer: Any, stored: StoredModel, kinds: Any) -> None:
    tokenizer = stored.tokenizer
    tokens = [tokenizer.backend.id_to_token(index) for index in range(stored.vocab_size)]
    types = [kinds.UNUSED if token is None else kinds.NORMAL for token in tokens]
    for index, token in tokenizer.backend.get_added_tokens_decoder().items():
        types[index] = kinds.CONTROL if token.special and token.content not in VISIBLE_MARKERS else kinds.USER_DEFINED
    writer.add_tokenizer_pre(split_name(tokenizer))
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.definition)["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    end_of_turn = ChatEncoder(tokenizer).end_of_turn_id
    writer.add_eot_token_id(tokenizer.eos_id if end_of_turn is None else end_of_turn)
    writer.add_add_bos_token(tokenizer.conventions.prompt_has_bos)
    writer.add_chat_template(tokenizer.conventions.chat_template)
