"""Turns a SmolLM2 checkpoint into the 8-bit GGUF file that llama.cpp reads, without torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

_EIGHT_BIT = gguf.GGMLQuantizationType.Q8_0


def convert(config_file: Path, tokenizer_file: Path, weights_file: Path, target: Path) -> None:
    config = json.loads(config_file.read_bytes())
    with closing(gguf.GGUFWriter(target, "llama")) as writer:
        _add_shape(writer, config)
        _add_tokenizer(writer, config, json.loads(tokenizer_file.read_bytes()))
        _add_weights(writer, config, weights_file)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], weights_file: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(weights_file):
        if "q_proj" in name:
            tensor = _interleaved(tensor, config["num_attention_heads"])
        elif "k_proj" in name:
            tensor = _interleaved(tensor, config["num_key_value_heads"])
        new_name = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(new_name, tensor)
        else:
            writer.add_tensor(new_name, gguf.quantize(tensor, _EIGHT_BIT), raw_dtype=_EIGHT_BIT)


def _interleaved(tensor: np.ndarray, heads: int) -> np.ndarray:
    """Rotary embeddings turn pairs of rows. A checkpoint has the two halves of a head apart; llama.cpp, paired."""
    return tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)


def _tensors(weights_file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Read safetensors here, because its library cannot give bfloat16 to numpy."""
    with weights_file.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        index.pop("__metadata__", None)
        data_start = file.tell()
        for name, tensor in index.items():
            if tensor["dtype"] != "BF16":
                raise ValueError(f"{name} is {tensor['dtype']}, and only BF16 weights can be converted.")
            start, end = tensor["data_offsets"]
            file.seek(data_start + start)
            upper_halves = np.frombuffer(file.read(end - start), "<u2")  # a bfloat16 is the top of a float32
            yield name, (upper_halves.astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"])
