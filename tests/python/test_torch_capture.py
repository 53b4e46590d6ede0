"""`halfbyte.torch.capture` gives the stages that `halfbyte trace` gives, and leaves the model as it was."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import halfbyte
from halfbyte import _traces
from tiny_language import random_ids, relative_error, write_case, write_model

# Both sides are float32, so only the order of sums differs.
F32_BOUND = 2e-5
LAYER = ["norm1", "qkv", "q", "k", "attention", "attention_out", "norm2", "fc1", "activated", "fc2", "out"]
BLOCK = ["norm1", "qkv", "mixed", "attention", "post_attention", "norm2", "fc1", "activated", "fc2", "out"]
IDS = random_ids(12)


@pytest.fixture
def llama(transformers, tmp_path):
    return transformers.AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "model"))


def hook_count(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # its successor is not in every release
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_prompt_and_decoded_tokens_give_our_stages(torch, transformers, command, tmp_path, model_type):
    folder = write_model(tmp_path / "model", model_type=model_type)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    cache = transformers.DynamicCache()
    with halfbyte.torch.capture(model) as run:
        for ids in (IDS[:10], IDS[10:11], IDS[11:]):
            cache = model(torch.tensor([ids]), past_key_values=cache).past_key_values
    order = ["embedded", *(f"layers.{index}.{stage}" for index in range(2) for stage in LAYER), "norm", "logits"]
    assert list(run) == ["input_ids", *order]
    assert run["input_ids"].tolist() == IDS

    description = {"family": "lm", "model": str(folder), "order": order, "options": {"prefill": 10}}
    case = write_case(tmp_path / "case", description, input_ids=np.array(IDS))
    command("trace", case, "-o", tmp_path / "ours.safetensors", "--json").json()
    run.save(tmp_path / "theirs.safetensors")
    ours, theirs = (load_file(tmp_path / f"{name}.safetensors") for name in ("ours", "theirs"))
    for stage in order:
        assert relative_error(theirs[stage], ours[stage]) <= F32_BOUND, stage


@pytest.mark.parametrize("is_fused", [False, True])
def test_h3_call_gives_our_stages(command, tmp_path, is_fused):
    import tiny_h3

    model, case = tiny_h3.make_model(), tiny_h3.Case([("first", (1, 4, 6), 0)])
    checkpoint = tiny_h3.save_as(model, "single", tmp_path)
    if is_fused:
        model.fuse_qkv_projections()
    with halfbyte.torch.capture(model) as run:
        case.their_velocity(model)
    blocks = [f"blocks.{index}.{stage}" for index in range(2) for stage in BLOCK]
    assert list(run) == ["position_ids", "timesteps", "segments", "adaln_rows", "hidden", *blocks]
    order = [stage for stage in run if stage != "segments"]
    ours = case.trace(command, tmp_path, checkpoint, order, kind="forward", sigma=0.8)
    for stage in order:
        assert relative_error(run[stage], ours[stage]) <= F32_BOUND, stage
    spelled_out = [row for start, stop, row in run["segments"].tolist() for _ in range(start, stop)]
    assert spelled_out == ours["adaln_rows"].tolist()


def verdict(command, run, folder, *against):
    run.save(folder / "theirs.safetensors")
    outcome = command("diff", folder / "theirs.safetensors", *against, "--json")
    assert outcome.status != 2, outcome.stderr
    return json.loads(outcome.stdout)["first_divergence"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_diff_passes_an_honest_llama_and_finds_a_wrong_rope(torch, llama, command, tmp_path, monkeypatch, dtype):
    model = type(llama).from_pretrained(tmp_path / "model", dtype=getattr(torch, dtype))

    def first_divergence():
        with halfbyte.torch.capture(model) as run:
            model(torch.tensor([IDS]))
        return verdict(command, run, tmp_path, "--model", tmp_path / "model")

    assert first_divergence() is None
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: x.flip(-1))
    assert first_divergence() == "layers.0.q"


def test_diff_passes_an_honest_h3_and_finds_a_wrong_activation(torch, command, tmp_path):
    import tiny_h3

    model = tiny_h3.make_model()
    checkpoint = tiny_h3.save_as(model, "single", tmp_path)

    def first_divergence():
        with halfbyte.torch.capture(model) as run:
            tiny_h3.Case().their_velocity(model)
        return verdict(command, run, tmp_path, "--model", checkpoint)

    assert first_divergence() is None
    model.transformer_blocks[1].ff.net[0].activation = torch.nn.GELU()
    assert first_divergence() == "blocks.1.activated"


def test_saved_trace_keeps_the_order_the_types_and_the_bits(torch, llama, tmp_path):
    with halfbyte.torch.capture(llama, stages=["logits", "layers.1.fc?"]) as run, torch.autocast("cpu", torch.bfloat16):
        logits = llama(torch.tensor([IDS, IDS[::-1]])).logits
    run.save(tmp_path / "trace.safetensors")
    source = _traces.open(tmp_path / "trace.safetensors")
    assert json.loads(source.metadata["order"]) == ["input_ids", "layers.1.fc1", "layers.1.fc2", "logits"]
    assert json.loads(source.metadata["run"])["dtype"] == "bf16"
    assert torch.equal(torch.from_dlpack(source.tensor("logits")), logits.flatten(0, 1))


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_model_is_left_as_it_was_even_after_a_failure(torch, llama, failure):
    ids = torch.tensor([IDS])
    source = sys.modules[type(llama).__module__]
    expected, rotate = llama(ids).logits, source.apply_rotary_pos_emb
    hooks = hook_count(llama)

    def fail(*_):
        raise failure

    with halfbyte.torch.capture(llama) as run:
        assert torch.equal(llama(ids).logits, expected)
        with llama.model.layers[1].self_attn.o_proj.register_forward_hook(fail), pytest.raises(failure):
            llama(ids)
    llama(ids)
    assert (hook_count(llama), source.apply_rotary_pos_emb) == (hooks, rotate)
    assert len(run["logits"]) == len(IDS)


def test_other_hooks_count_as_part_of_their_module(torch, llama):
    llama.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].zero_())
    with halfbyte.torch.capture(llama) as run, torch.no_grad():
        llama(torch.tensor([IDS]))
    assert run["layers.0.activated"].any()
    assert not run["layers.0.fc2"].any()


def test_mistakes_are_named(torch, llama, tmp_path):
    with pytest.raises(halfbyte.Error, match="cannot capture a Linear"):
        halfbyte.torch.capture(torch.nn.Linear(1, 1))
    with pytest.raises(halfbyte.Error, match="matches no stage"), halfbyte.torch.capture(llama, stages="blocks.0.*"):
        pass
    assert hook_count(llama) == 0
    with pytest.raises(halfbyte.Error, match="nothing was recorded"):
        halfbyte.torch.capture(llama).save(tmp_path / "trace.safetensors")
