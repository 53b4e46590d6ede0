"""The plug-in in real vLLM: its layer classes and loaders on one rank and on two, and its server."""

import json
import os
import socket
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import halfbyte
import tiny_language as tiny
import tiny_rotated

pytest.importorskip("vllm", reason="needs vLLM, which has an environment of its own: see docs/guides/vllm.md")

METHODS = {"paroquant": "paroquant_mxfp4", "modelopt": "halfbyte_nvfp4", "compressed-tensors": "halfbyte_nvfp4"}
HYBRID = tiny.HYBRID | {"head_dim": 64, "attention_bias": True, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def environment():
    plugins = metadata.entry_points(group="vllm.general_plugins")
    if "halfbyte.vllm:register" not in {plugin.value for plugin in plugins}:
        pytest.skip("needs halfbyte installed beside vLLM, for its entry point")
    return os.environ | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}


def test_a_name_that_is_taken_is_left_alone(monkeypatch):
    from vllm.model_executor.layers import quantization

    import halfbyte.vllm

    monkeypatch.setattr(quantization, "QUANTIZATION_METHODS", ["paroquant_mxfp4"])
    monkeypatch.setattr(quantization, "_CUSTOMIZED_METHOD_TO_QUANT_CONFIG", {"paroquant_mxfp4": "theirs"})
    halfbyte.vllm.register()
    halfbyte.vllm.register()
    assert quantization.QUANTIZATION_METHODS == ["paroquant_mxfp4", "halfbyte_nvfp4"]
    assert quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG["paroquant_mxfp4"] == "theirs"


@pytest.mark.parametrize(("form", "owner"), [("modelopt", "{}_proj."), ("compressed-tensors", "")])
@pytest.mark.parametrize(("cache", "expected"), [("fp8", [0.25, 0.5]), ("auto", [1, 1])])
def test_an_fp8_cache_gets_the_checkpoints_scales(tmp_path, form, owner, cache, expected):
    import torch
    from safetensors.torch import load_file, save_file
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    import halfbyte.vllm

    folder = tiny_rotated.write(tmp_path, form)
    tensors = load_file(folder / "model.safetensors")
    for index in range(tiny.USUAL["num_hidden_layers"]):
        for part, scale in {"k": 0.25, "v": 0.5}.items():
            tensors[f"model.layers.{index}.self_attn.{owner.format(part)}{part}_scale"] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors")
    halfbyte.vllm.register()
    arguments = EngineArgs(str(folder), quantization=METHODS[form], dtype="bfloat16", kv_cache_dtype=cache)
    arguments.enforce_eager = True
    with set_current_vllm_config(config := arguments.create_engine_config()):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        attention = get_model(vllm_config=config).model.layers[0].self_attn.attn
    assert [attention._k_scale.item(), attention._v_scale.item()] == expected


def test_a_rotation_at_run_time_is_refused():
    from halfbyte.vllm._config import Nvfp4Config

    online = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
    with pytest.raises(halfbyte.Error, match="run time"):
        Nvfp4Config.from_config({"quant_method": "compressed-tensors", "transform_config": online})


@pytest.mark.parametrize("ranks", [1, 2])
def test_vllms_layers_load_merge_and_slice(environment, tmp_path, ranks):
    models = {str(tiny_rotated.write(tmp_path / form, form, **HYBRID)): name for form, name in METHODS.items()}
    script = Path(__file__).with_name("vllm_layers.py")
    # vLLM's own worker sets this. With AVX-512 it names the memory that the ranks share.
    environment = environment | {"VLLM_DIST_IDENT": str(os.getpid())}
    workers = [
        subprocess.Popen(
            [sys.executable, script, str(rank), str(ranks), tmp_path / "store", json.dumps(models)], env=environment
        )
        for rank in range(ranks)
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("form", ["paroquant", "modelopt"])
def test_the_server_answers_an_openai_client_as_the_native_engine_would(environment, tmp_path, form):
    import openai

    folder, prompt = tiny_rotated.write(tmp_path, form), tiny.random_ids(9)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--max-model-len", "128"]
    flags += ["--enforce-eager", "--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.1"]
    flags += ["--quantization", METHODS[form]] * (form != "paroquant")
    server = subprocess.Popen([Path(sys.executable).with_name("vllm"), "serve", folder, *flags], env=environment)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        for _ in range(900):
            assert server.poll() is None
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                time.sleep(1)
        answer = client.completions.create(
            model=str(folder),
            prompt=prompt,
            max_tokens=6,
            temperature=0,
            logprobs=0,
            extra_body={"return_tokens_as_token_ids": True},
        ).choices[0]
    finally:
        server.terminate()
        server.wait(60)
    written = [int(token.removeprefix("token_id:")) for token in answer.logprobs.tokens]
    native = halfbyte.load(folder, device="cpu", precision="w4a8" if form == "paroquant" else "w4a16")
    expected = tiny.log_softmax(native.logits(prompt + written[:-1])[len(prompt) - 1 :])
    assert written == expected.argmax(-1).tolist()
    # The last bit of an f32 sum can move an E4M3 input by a whole step.
    assert np.abs(answer.logprobs.token_logprobs - expected.max(-1)).max() <= (5e-2 if form == "paroquant" else 1e-4)
