"""Downloads SmolLM2 and converts it to the GGUF file that llama-server reads, without torch."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from numpy.typing import NDArray

from scripts.tools import TOOLS, exclusively

Size = Literal["135M", "360M"]
Tensor = NDArray[np.float32]

SIZES: tuple[Size, ...] = ("135M", "360M")
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def model_file(size: Size = "360M") -> Path:
    """The 8-bit GGUF of SmolLM2-`size`-Instruct, made on first use."""
    name = f"SmolLM2-{size}-Instruct"
    target = TOOLS / f"{name}-Q8_0.gguf"
    with exclusively(name):
        if not target.exists():
            from huggingface_hub import snapshot_download

            print(f"Downloading {name} and converting it to {target}", file=sys.stderr)
            source = Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=FILES))
            unfinished = target.with_suffix(".part")
            convert(name, source, unfinished)
            unfinished.replace(target)
    return target


def convert(name: str, source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, arch="llama")
    writer.add_name(name)
    _describe_network(writer, config)
    _describe_tokenizer(writer, source)
    _add_tensors(writer, config, source / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    setters = {
        "vocab_size": writer.add_vocab_size,
        "max_position_embeddings": writer.add_context_length,
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }
    for key, add in setters.items():
        add(config[key])
    writer.add_rope_dimension_count(_head_size(config))


def _describe_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for byte-level BPE
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)  # the chat template opens the prompt itself
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def _add_tensors(writer: gguf.GGUFWriter, config: dict[str, Any], path: Path) -> None:
    renames = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _read_safetensors(path):
        layer = name.removesuffix(".weight")
        if layer.endswith(("q_proj", "k_proj")):
            tensor = _interleave_rotary_pairs(tensor, _head_size(config))
        # llama.cpp wants the norms, which are the only vectors, at full precision.
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{renames[layer]}.weight", gguf.quantize(tensor, kind), raw_dtype=kind)


def _head_size(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _interleave_rotary_pairs(projection: Tensor, head_size: int) -> Tensor:
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    heads = projection.reshape(-1, head_size, projection.shape[1])
    return np.stack(np.split(heads, 2, axis=1), axis=2).reshape(projection.shape)


def _read_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Read directly, because numpy has no bfloat16 for the safetensors package to load into."""
    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        index.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in index.items():
            if entry["dtype"] != "BF16":
                raise ValueError(f"{name} in {path} is {entry['dtype']}; only BF16 is supported.")
            begin, end = entry["data_offsets"]
            file.seek(data_start + begin)
            # A bfloat16 is the upper half of a float32.
            upper = np.frombuffer(file.read(end - begin), "<u2").astype(np.uint32)
            yield name, (upper << 16).view(np.float32).reshape(entry["shape"])
