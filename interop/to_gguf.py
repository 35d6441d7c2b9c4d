"""A GGUF file for llama.cpp, whose own converter refuses any newly trained vocabulary."""

import json
from pathlib import Path
from typing import Any

from config import UserError, import_extra
from interop.names import transformers_name, unpadded_weights
from interop.stored_model import StoredModel
from tokenizer import SPLIT_PATTERN, Tokenizer

# llama.cpp splits text by patterns that it has built in, and a file can only name one of them.
BUILT_IN_SPLITS = {
    (SPLIT_PATTERN, "bytes"): "qwen2",
    ("bytes and GPT-2's pattern",): "gpt-2",
    ("single digits", "bytes and GPT-2's pattern"): "smollm",
}


def write_gguf(stored: StoredModel, path: Path) -> None:
    gguf = import_extra("gguf", "Exporting to GGUF")
    shape, split = stored.shape, split_name(stored.tokenizer)
    architecture = gguf.MODEL_ARCH.QWEN3 if shape.qk_norm else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(shape.seq_len)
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
    writer.add_tokenizer_pre(split)
    add_vocabulary(writer, stored, gguf.TokenType)

    names = gguf.get_tensor_name_map(architecture, shape.n_layers)
    for name, weight in unpadded_weights(stored.build()).items():
        if not shape.qk_norm and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's Llama rotates neighbours in a head, where its Qwen3, like us, pairs the two halves.
            weight = weight.unflatten(0, (-1, 2, shape.head_width // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(transformers_name(name), try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def split_name(tokenizer: Tokenizer) -> str:
    def describe(step: dict[str, Any]) -> str:
        if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
            return "bytes and GPT-2's pattern" if step["use_regex"] else "bytes"
        if step.get("type") == "Split" and step["behavior"] == "Isolated":
            return step["pattern"].get("Regex", "")
        return "single digits" if step.get("individual_digits") else str(step.get("type"))

    steps = tuple(map(describe, tokenizer.split_steps))
    content = json.loads(tokenizer.definition)
    # Qwen3's own file has an NFC normalizer, which llama.cpp leaves out for it too.
    plain = content["model"]["type"] == "BPE" and content["normalizer"] in (None, {"type": "NFC"})
    if not plain or steps not in BUILT_IN_SPLITS:
        raise UserError(
            f"This tokenizer's normalizer or pre_tokenizer {steps} cannot go into GGUF, since llama.cpp would split "
            "text differently. Export with --format transformers, and try llama.cpp's own converter."
        )
    return BUILT_IN_SPLITS[steps]


def add_vocabulary(writer: Any, stored: StoredModel, kinds: Any) -> None:
    tokenizer = stored.tokenizer
    tokens = [tokenizer.backend.id_to_token(index) for index in range(stored.vocab_size)]
    types = [kinds.UNUSED if token is None else kinds.NORMAL for token in tokens]
    for index, token in tokenizer.backend.get_added_tokens_decoder().items():
        types[index] = kinds.CONTROL if token.special else kinds.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.definition)["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_add_bos_token(tokenizer.conventions.prompt_has_bos)
    writer.add_chat_template(tokenizer.conventions.chat_template)
