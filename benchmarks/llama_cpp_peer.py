"""llama.cpp as a peer: a context that runs a GGUF file."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
from common import seconds
from numpy.typing import NDArray

_ignore_log = llama_cpp.llama_log_callback(lambda _level, _text, _data: None)


def build_description() -> str:
    features = llama_cpp.llama_print_system_info().decode().removeprefix("CPU :").replace(" = 1 |", "").strip()
    return f"llama-cpp-python {llama_cpp.__version__} with {features}"


@dataclass(frozen=True)
class Settings:
    flash_attention: bool
    batch_rows: int


class LlamaCpp:
    """One context over a GGUF file, with llama.cpp's repacked weights and its default f16 cache."""

    def __init__(self, path: Path, settings: Settings, threads: int, positions: int) -> None:
        llama_cpp.llama_log_set(_ignore_log, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = positions
        params.n_ubatch = settings.batch_rows
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(settings.flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, params)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def last_logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        self._forget()
        return self._feed(ids).copy()

    def rates(self, ids: Sequence[int], new_tokens: int) -> tuple[float, float]:
        """Tokens a second in prefill, and in the greedy decode that follows it."""

        def decode() -> None:
            logits = self._logits()
            for _ in range(new_tokens):
                logits = self._feed([int(logits.argmax())])

        self._forget()
        prefill_seconds = seconds(lambda: self._feed(ids))
        return len(ids) / prefill_seconds, new_tokens / seconds(decode)

    def _forget(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _feed(self, ids: Sequence[int]) -> NDArray[np.float32]:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if status := llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        return self._logits()

    def _logits(self) -> NDArray[np.float32]:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._vocabulary,))
