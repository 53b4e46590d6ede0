"""`check` and `diff` on DeepSeek-V4."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from checkpoint_files import f32, read_tensors
from halfbyte import _hub
from test_check import MODES
from tiny_deepseek import write_checkpoint, write_model
from tiny_language import edit_json, random_ids, write_case

ATTENTION = ["attn_in", "q", "kv", "attn_out", "attn_unrotated", "wo_a", "wo_b"]
COMPRESSED = ["compressed_kv", "index_k", "index_scores", "index_mask"]
EXPERTS = ["moe_in", "router", "moe_out", "out"]
ORDER = [
    "input_ids",
    *(f"layers.0.{role}" for role in ATTENTION + EXPERTS),
    *(f"layers.1.{role}" for role in ATTENTION[:3] + COMPRESSED + ATTENTION[3:] + EXPERTS),
    *("layers.2.router", "layers.2.out", "head_in", "logits"),
]
# The relative error of wo_b alone: one rounding of its input, and in two recipes of its weights too, then of the sum.
PROJECTION_ERRORS = {"w4a4": 0.11, "e4m3-token": 0.042, "int8-hadamard": 0.014, "int8-block": 0.0065, "bf16": 0.0019}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deepseek"), "nvfp4")


@pytest.fixture
def trace(command, model, tmp_path):
    def run(name, *flags, folder=model):
        description = {"family": "lm", "model": str(folder), "order": ORDER, "options": {"prefill": 50}}
        case = write_case(tmp_path / "case", description, input_ids=np.array(random_ids(60)))
        assert command("trace", case, "-o", tmp_path / f"{name}.safetensors", *flags).status == 0
        return tmp_path / f"{name}.safetensors"

    return run


def changed(model, folder, scale_by_name):
    tensors = read_tensors(model)
    tensors |= {name: f32(tensors[name][1] * scale) for name, scale in scale_by_name.items()}
    return write_checkpoint(folder, json.loads((model / "config.json").read_text()), tensors)


def verdict(outcome):
    assert outcome.status == 1, outcome.stderr
    report = json.loads(outcome.stdout)
    return report["first_divergence"], report["cause"]


@pytest.mark.parametrize("mode", [*MODES, "--dtype bf16 --precision w4a16 --fp8-cache"])
def test_the_fast_path_raises_no_alarm(command, model, device, mode):
    outcome = command("check", model, "--rows", 70, "--device", device, "--json", *mode.split())
    assert outcome.status == 0, outcome.stderr + outcome.stdout
    report = outcome.json()
    error = next((error for word, error in PROJECTION_ERRORS.items() if word in mode), 1e-6)
    # Errors add in squares over four GEMMs, or over a dozen roundings to bf16, and the softmax enlarges some.
    path_error = np.linalg.norm([2.5 * error, 0.006 * ("bf16" in mode), 0.04 * ("fp8" in mode)])
    for trial in report["trials"]:
        assert trial["wo_b_cosine"] >= 1 - error**2 / 2
        assert trial["attention_cosine"] >= 1 - path_error**2 / 2
    assert [trial["kind"] for trial in report["trials"]] == ["HCA", "CSA", "sliding"]
    agreement = {entry["name"]: entry["agreement"] for entry in report["choices"]}
    assert agreement["layers.0.expert_choices"] == 1
    assert (agreement["layers.1.index_choices"] < 0.95) == ("w4a4" in mode)


def test_one_layer_runs_from_its_own_shard_and_the_ends(command, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "part", ignore=shutil.ignore_patterns("layers.[02].*"))
    shown = command("check", folder, "--layers", 1, "--prompt", "Hi!")
    assert shown.status == 0
    for words in (
        "sinks:",
        "largest",
        "NaN",
        "top tokens",
        "deviation",
        "exercise the compressor",
        "exercise the indexer",
    ):
        assert words in shown.stdout
    (trial,) = command("check", folder, "--token-ids", ",".join(map(str, random_ids(24))), "--json").json()["trials"]
    assert trial["notes"] == []
    assert len(trial["top_tokens"]) == 5
    assert trial["sinks"] == pytest.approx(read_tensors(folder)["model.layers.1.self_attn.sinks"][1].tolist())
    assert command("check", folder, "--layers", 0).refused("does not hold all of layer 0")
    assert command("check", folder, "--token-ids", 1, 258).refused("258", "outside the vocabulary")

    (folder / "ends.safetensors").unlink()
    assert "the head is not on disk" in command("check", folder, "--rows", 8).stdout
    assert command("check", folder, "--token-ids", 1).refused("does not hold the embedding")


def test_the_top_tokens_are_those_of_a_model_of_that_layer(command, tmp_path, torch, transformers):
    if not hasattr(transformers, "DeepseekV4ForCausalLM"):
        pytest.skip("needs a transformers with DeepSeek-V4")
    folder = write_model(tmp_path, num_hidden_layers=1, layer_types=["heavily_compressed_attention"])
    ids = random_ids(15)
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0, -1]
    (trial,) = command("check", folder, "--token-ids", *ids, "--dtype", "f32", "--json").json()["trials"]
    assert [token["id"] for token in trial["top_tokens"]] == logits.topk(5).indices.tolist()
    assert trial["logits_deviation"] == pytest.approx(float(logits.std(correction=0)), rel=1e-4)


@pytest.mark.parametrize("scale", [0.1, 100])
def test_logits_of_an_absurd_size_fail(command, model, tmp_path, scale):
    folder = changed(model, tmp_path, {"lm_head.weight": scale})
    stage, cause = verdict(command("check", folder, "--layers", 0, "--rows", 6, "--json"))
    assert stage == "logits"
    assert "outside 0.5 to 50" in cause


@pytest.mark.parametrize(("layer", "words"), [("o_b_proj", "wo_b alone"), ("kv_proj", "whole attention path")])
def test_a_calibration_that_clips_fails_by_its_cosine(command, model, tmp_path, layer, words):
    folder = changed(model, tmp_path, {f"model.layers.0.self_attn.{layer}.input_scale": 0.001})
    stage, cause = verdict(command("check", folder, "--layers", 0, "--rows", 12, "--precision", "w4a4", "--json"))
    assert stage == "layers.0.wo_b"
    assert words in cause


def test_tokens_fetch_the_ends_but_no_draft_block(tmp_path):
    names = ["embed.weight", "layers.0.attn.wkv.weight", "layers.1.attn.wkv.weight", "mtp.0.norm.weight"]
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={name: f"{i}" for i, name in enumerate(names)})
    assert _hub.weight_patterns(tmp_path, lambda tensor: _hub._is_in({0, _hub.OUTSIDE}, tensor)) == ["0", "1"]


@pytest.mark.parametrize(
    "mode", ["--dtype bf16", "--dtype bf16 --fp8-cache", "--recipe e4m3-token", "--precision w4a4"]
)
def test_diff_takes_a_correct_runs_other_choices_for_no_mistake(command, model, trace, device, mode):
    rounded = trace("rounded", "--device", device, *mode.split())
    for against in ([trace("exact")], ["--model", model]):
        outcome = command("diff", rounded, *against, "--json")
        assert outcome.status == 0, verdict(outcome)
        assert len(outcome.json()["choices"]) == 4


@pytest.mark.parametrize(
    ("tensor", "scale", "stage"),
    [
        ("self_attn.sinks", 0, "attn_out"),
        ("self_attn.compressor.position_bias", 0, "compressed_kv"),
        ("self_attn.compressor.indexer.weights_proj.weight_scale_2", 1.5, "index_scores"),
        ("mlp.gate.e_score_correction_bias", 0, "expert_choices router"),
        ("mlp.experts.5.up_proj.weight_scale_2", 1.5, "moe_out"),
    ],
)
def test_diff_finds_the_stage_of_a_wrong_tensor(command, model, trace, tmp_path, tensor, scale, stage):
    wrong = trace(
        "wrong", "--dtype", "bf16", folder=changed(model, tmp_path / "m", {f"model.layers.1.{tensor}": scale})
    )
    for against in ([trace("exact")], ["--model", model]):
        found, _ = verdict(command("diff", wrong, *against, "--json"))
        assert found.removeprefix("layers.1.") in stage.split()


def test_a_prompt_shorter_than_a_block_has_compressed_stages_without_rows(command, model, tmp_path, device):
    description = {"family": "lm", "model": str(model), "order": ORDER, "options": {"prefill": 2}}
    case = write_case(tmp_path / "case", description, input_ids=np.array(random_ids(3)))
    output = tmp_path / "short.safetensors"
    report = command("trace", case, "-o", output, "--device", device, "--json").json()
    shapes = {stage["name"]: stage["shape"] for stage in report["stages"]}
    assert [shapes[f"layers.1.{role}"] for role in COMPRESSED] == [[0, 64], [0, 32], [3, 0], [3, 0]]
    assert command("diff", output, output).status == 0
    assert command("diff", output, "--model", model).status == 0


def test_diff_refuses_captures_that_the_model_cannot_have_made(command, model, trace, tmp_path):
    stages = load_file(trace("exact"))
    path = tmp_path / "edited.safetensors"
    save_file(stages | {"layers.1.kv": stages["layers.1.kv"][:, :32].copy()}, path)
    assert command("diff", path, "--model", model).refused("layers.1.kv", "[60, 64]")
    save_file(stages | {"layers.1.index_mask": np.ones_like(stages["layers.1.index_mask"])}, path)
    assert verdict(command("diff", path, "--model", model, "--json"))[0] == "layers.1.index_choices"
