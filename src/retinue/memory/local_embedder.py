"""Embeddings on this machine, from an ONNX model that is pooled by its mean, as MiniLM is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from retinue.protocol.errors import ConfigError, clip, describe

FILES = ("tokenizer.json", "onnx/model.onnx")
MAX_TOKENS = 256

Vectors = np.ndarray[tuple[int, ...], np.dtype[np.float32]]


class LocalEmbedder:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the library loads
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer, Truncation

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        # By default, idle threads spin on the cores that the roles need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            vocabulary, network = model_files(name)
            tokenizer = Tokenizer.from_file(vocabulary)
            tokenizer.padding, tokenizer.truncation = None, Truncation(MAX_TOKENS)
            self._tokenizer = tokenizer.compile()
            self._session = onnxruntime.InferenceSession(
                network, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            raise ConfigError(
                f"The embedder {name} could not be loaded: {clip(describe(error), 300)} It must be "
                f"a Hugging Face model or a folder, with {' and '.join(FILES)}."
            ) from None
        self._inputs = [each.name for each in self._session.get_inputs()]

    def embed(self, texts: Sequence[str]) -> Vectors:
        # One at a time: on a processor, padding a batch costs more than batching saves.
        return np.array([self._one(text) for text in texts], np.float32)

    def _one(self, text: str) -> Vectors:
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        states = self._session.run(None, {name: known[name] for name in self._inputs})[0]
        vector: Vectors = states[0].mean(axis=0)
        return vector


local_embedder = cache(LocalEmbedder)


def model_files(name: str) -> list[str]:
    """Hugging Face is asked only for what has not been downloaded yet."""
    if os.path.isabs(name):
        return [str(Path(name, file)) for file in FILES]
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = {file: try_to_load_from_cache(name, file) for file in FILES}
    return [
        path if isinstance(path, str) else hf_hub_download(name, file)
        for file, path in cached.items()
    ]
