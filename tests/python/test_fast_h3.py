"""FastH3, Sol, PDD, the step cache and declared schedules, against diffusers' model with each formula written out."""

import json
import math
import sys
from itertools import accumulate, pairwise

import pytest

import halfbyte
import tiny_h3
from halfbyte import _cli
from tiny_h3 import Case, audio_rows, distance, joined, torch, video_rows

# Both sides are float32 but for attention's formula, so only the order of sums differs.
F32_BOUND = 5e-5
CLIP = ["--width=288", "--height=160", "--frames=22", "--text-tokens=7", "--json"]
SMALL = {"width": 64, "height": 64, "frames": 5, "text_tokens": 3}
INNER = tiny_h3.HEADS * tiny_h3.HEAD_DIM


@pytest.fixture
def theirs():
    return tiny_h3.make_model()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    for preset in ("h3-tiny", "h3-tiny-fast"):
        assert _cli.main(["synth", preset, "-o", str(folder / f"{preset}.safetensors"), "--layers", "3"]) == 0
    return folder


@pytest.fixture
def fast(folder):
    return folder / "h3-tiny-fast.safetensors"


@pytest.fixture
def base(folder):
    return folder / "h3-tiny.safetensors"


def replace_attention(monkeypatch, model, formula):
    """`formula(block, x, q, k, v)` takes float64 [heads, rows, head_dim], and attention's input x."""
    module = sys.modules[type(model).__module__]
    usual, running = module.dispatch_attention_fn, []
    for index, block in enumerate(model.transformer_blocks):
        block.attn.to_q.register_forward_pre_hook(lambda _, args, index=index: running.append((index, args[0][0])))

    def attend(q, k, v, **options):
        if not running:
            return usual(q, k, v, **options)
        heads = (part[0].transpose(0, 1).double() for part in (q, k, v))
        return formula(*running.pop(), *heads).transpose(0, 1)[None].float()

    monkeypatch.setattr(module, "dispatch_attention_fn", attend)


def means(x, tile):
    return torch.stack([x[:, tile == index].mean(1) for index in range(int(tile.max()) + 1)], 1)


def vsa(q, k, v, gate, runs, grid, sparsity):
    tile, prefix = [], 0
    for rows in runs:
        tile.append(prefix + torch.arange(rows) // 64)
        prefix += math.ceil(rows / 64)
    t, y, x = torch.meshgrid(*(torch.arange(side) // 4 for side in grid), indexing="ij")
    tile = torch.cat([*tile, prefix + ((t * (y.max() + 1) + y) * (x.max() + 1) + x).flatten()])
    coarse = means(q, tile) @ means(k, tile).mT / math.sqrt(128)
    best = coarse[..., prefix:].topk(math.ceil((1 - sparsity) * (coarse.shape[-1] - prefix))).indices + prefix
    kept = torch.zeros_like(coarse, dtype=torch.bool).scatter(-1, best, True)
    kept[:, :prefix] = kept[..., :prefix] = True
    fine = (q @ k.mT / math.sqrt(128)).masked_fill(~kept[:, tile][..., tile], -math.inf).softmax(-1) @ v
    return fine + gate * (coarse.softmax(-1) @ means(v, tile))[:, tile]


def sol(q, k, v, prefix_rows, tau):
    block = torch.arange(q.shape[1]) // 64
    queries, keys, values = (means(part, block) for part in (q, k, v))
    scores = queries @ (keys - keys.mean(1, keepdim=True)).mT
    deviations = (queries**2 @ keys.var(1, correction=0)[..., None]).sqrt()
    i, j = torch.arange(keys.shape[1])[:, None], torch.arange(keys.shape[1])
    exact = (scores > tau * deviations) | ((i - j).abs() <= 1) | (torch.minimum(i, j) < math.ceil(prefix_rows / 64))
    assert not exact.all()
    listed = (q @ k.mT / math.sqrt(128)).masked_fill(~exact[:, block][..., block], -math.inf)
    skipped = (q @ keys.mT / math.sqrt(128) + block.bincount().double().log()).masked_fill(exact[:, block], -math.inf)
    return torch.cat([listed, skipped], -1).softmax(-1) @ torch.cat([v, values], 1)


@pytest.mark.parametrize("source", ["original", "diffusers", ".set_weight", ".weight"])
def test_vsa_follows_its_formula_wherever_the_gates_come_from(command, tmp_path, monkeypatch, theirs, device, source):
    case = Case([("first", (1, 10, 12), 0), ("last", (1, 10, 12), 0)], size=(5, 10, 12))
    gates = torch.randn(tiny_h3.BLOCKS, INNER, tiny_h3.HIDDEN) / 8
    strength, options = 1.0, {"vsa_sparsity": 0.7}
    named = {f"transformer_blocks.{index}.attn.to_gate_compress.weight": gate for index, gate in enumerate(gates)}
    if source == "original":
        tensors = tiny_h3.original_tensors(theirs) | {tiny_h3.original_name(key): gate for key, gate in named.items()}
    else:
        tensors = theirs.state_dict() | (named if source == "diffusers" else {})
    if source.startswith("."):
        whole = {key.replace(".weight", source): gate for key, gate in named.items()}
        strength = 0.5
        options["loras"] = [{"file": str(tiny_h3.save(whole, tmp_path / "gates.safetensors")), "strength": strength}]
    model = tiny_h3.save(tensors, tmp_path / "model.safetensors")
    ours = case.our_velocity(command, tmp_path, model, "--device", device, **options)

    def formula(block, x, q, k, v):
        gate = (strength * x @ gates[block].T).view(len(x), tiny_h3.HEADS, -1).transpose(0, 1)
        return vsa(q, k, v, gate, runs=(6, 60, 10), grid=(5, 5, 6), sparsity=0.7)

    replace_attention(monkeypatch, theirs, formula)
    assert distance(ours, case.their_velocity(theirs)) <= F32_BOUND


@pytest.mark.parametrize("converts", [False, True])
def test_trim_s_adaln_reads_the_time_through_its_basis(command, tmp_path, theirs, converts):
    basis, tensors = torch.randn(16, theirs.config.time_embed_dim) / 4, theirs.state_dict()
    for name, weight in theirs.named_parameters():
        if name.endswith(("adaln_proj.linear.weight", "norm_out.linear.weight")):
            tensors[name] = torch.randn(len(weight), 16) / 8
            weight.copy_(tensors[name] @ basis)
    model = tiny_h3.save(tensors | {"adaln_basis.weight": basis}, tmp_path / "trim" / "model.safetensors")
    assert command("check", model, "--layers=1").status == 0
    if converts:
        notes = command("convert", model, "-o", tmp_path / "one.safetensors", "--to=nvfp4", "--json").json()["notes"]
        assert any("ComfyUI cannot load" in note for note in notes)
        assert (halfbyte.load(tmp_path / "one.safetensors").tensor("adaln_basis.weight") == basis.numpy()).all()
    else:
        assert distance(Case().our_velocity(command, tmp_path, model), Case().their_velocity(theirs)) <= F32_BOUND


def test_sol_follows_its_formula_after_the_dense_blocks(command, tmp_path, monkeypatch, theirs, device):
    case = Case([("first", (1, 14, 16), 0)], size=(7, 14, 16))
    recipe = {"tau": 0.7, "dense_steps": 0, "dense_blocks": 1, "min_rows": 0}
    model = tiny_h3.save_as(theirs, "single", tmp_path)
    ours = case.our_velocity(command, tmp_path, model, "--device", device, sol=recipe)
    dense = torch.nn.functional.scaled_dot_product_attention
    replace_attention(monkeypatch, theirs, lambda block, _, *qkv: sol(*qkv, 72, 0.7) if block else dense(*qkv))
    assert distance(ours, case.their_velocity(theirs)) <= F32_BOUND


def shift(level, amount):
    return amount * level / (1 + (amount - 1) * level)


def euler(case, model, levels, shifts=(12, 3), before_step=lambda *_: None):
    rows = [video_rows(case.inputs["video"]), audio_rows(case.inputs["audio"])]
    for now, then in pairwise([*levels, 0]):
        before_step(now, then)
        velocity = case.call(model, *rows, *(1 - shift(now, amount) for amount in shifts))
        rows = [x + (shift(now, f) - shift(then, f)) * v for x, v, f in zip(rows, velocity, shifts, strict=True)]
    return torch.cat([part.flatten() for part in rows])


def our_latents(case, command, folder, model, *flags, **options):
    stages = case.trace(command, folder, model, ["video", "audio"], *flags, kind="sample", **options)
    return joined(stages["video"], stages["audio"])


def test_a_bank_of_heads_is_blended_for_each_step_and_stream(command, tmp_path, theirs, device):
    case, count = Case(), 8
    layers = {"proj_out": (theirs.proj_out, 12), "audio_proj_out": (theirs.audio_proj_out, 3)}
    bank = {
        f"{name}.{part}": torch.randn(count, *getattr(layer, part).shape) / 10
        for name, (layer, _) in layers.items()
        for part in ("weight", "bias")
    }
    model = tiny_h3.save_as(theirs, "diffusers", tmp_path)
    lora = tiny_h3.save(bank, tmp_path / "pdd.safetensors", {"pdd_num_steps": "8", "pdd_block_size": "2"})
    ours = our_latents(case, command, tmp_path, model, "--device", device, loras=[{"file": str(lora)}])

    def blend(now, then):
        first, last = round((1 - now) * count), round((1 - then) * count)
        for name, (layer, amount) in layers.items():
            spans = shift(1 - torch.arange(first, last + 1) / count, amount).diff()
            for part in ("weight", "bias"):
                getattr(layer, part).copy_(torch.tensordot(spans / spans.sum(), bank[f"{name}.{part}"][first:last], 1))

    assert distance(ours, euler(case, theirs, [1, 0.75, 0.5, 0.25], before_step=blend)) <= F32_BOUND


def test_a_hit_of_the_step_cache_adds_the_last_miss_s_other_blocks(command, tmp_path, theirs, device):
    case, hits, kept = Case(), iter([False, False, True, False, True, False]), []
    model = tiny_h3.save_as(theirs, "single", tmp_path)
    cache = {"threshold": 100, "warmup": 2, "limit": 1}
    ours = our_latents(case, command, tmp_path, model, "--device", device, sampler="euler", steps=6, cache=cache)

    def last_block(_, args, kwargs, out):
        first = args[0] if args else kwargs["hidden_states"]
        if not next(hits):
            kept.append(out - first)
        return first + kept[-1]

    theirs.transformer_blocks[1].register_forward_hook(last_block, with_kwargs=True)
    assert distance(ours, euler(case, theirs, [1 - step / 6 for step in range(6)])) <= F32_BOUND


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        (
            "fastvideo_inference.json",
            {"dmd_denoising_steps": [990, 600, 150], "video_scheduler_shift": 7, "audio_scheduler_shift": 2},
        ),
        (
            "model_index.json",
            {"_minimax_h3": {"base_schedule": [0.99, 0.6, 0.15, 0], "sigma_shift_scales": {"video": 7, "audio": 2}}},
        ),
    ],
)
def test_a_folder_s_schedule_is_followed(command, tmp_path, theirs, name, declared):
    case, model = Case(), tiny_h3.save_as(theirs, "diffusers", tmp_path / "pipeline")
    (model.parent / name).write_text(json.dumps(declared))
    expected = euler(case, theirs, [0.99, 0.6, 0.15], (7, 2))
    assert distance(our_latents(case, command, tmp_path, model), expected) <= F32_BOUND
    assert command("sample", model, "-o", tmp_path / "x.safetensors", "--steps=20").refused(name, "3 noise levels")


@pytest.mark.parametrize(("gated", "output"), [(True, "out.safetensors"), (True, "out"), (False, "out.safetensors")])
def test_convert_keeps_the_gates_and_the_folder_s_schedule(command, tmp_path, theirs, gated, output):
    source = tmp_path / "pipeline" / "transformer"
    gates = {
        f"transformer_blocks.{index}.attn.to_gate_compress.weight": torch.randn(INNER, tiny_h3.HIDDEN) / 8
        for index in range(tiny_h3.BLOCKS * gated)
    }
    tiny_h3.save(theirs.state_dict() | gates, source / "model.safetensors")
    declared = {"dmd_denoising_steps": [999, 333], "video_scheduler_shift": 7, "vsa_sparsity": 0.75}
    declared["attention_backend"] = "VIDEO_SPARSE_ATTN_H3" if gated else "FLASH_ATTN"
    (source.parent / "fastvideo_inference.json").write_text(json.dumps(declared))
    layers = command("convert", source, "-o", tmp_path / output, "--to=nvfp4", "--json").json()["layers"]
    formats = [layer["format"] for layer in layers if layer["name"].endswith("to_gate_compress")]
    assert formats == ["nvfp4"] * len(gates)
    before, after = (halfbyte.load(path, device="cpu").sample(**SMALL) for path in (source, tmp_path / output))
    assert (after["sigmas"], after["shift_video"], after["shift_audio"]) == ([0.999, 0.333], 7, 3)
    assert after.get("vsa_sparsity") == (0.75 if gated else None)
    # NVFP4 moves each weight by a tenth.
    assert 0 < distance(after["video"], before["video"]) < 0.2


def test_a_declared_vsa_without_gates_is_refused(command, tmp_path, base):
    (tmp_path / "fastvideo_inference.json").write_text(json.dumps({"dmd_denoising_steps": [999], "vsa_sparsity": 0.8}))
    (tmp_path / "model.safetensors").symlink_to(base)
    flags = [tmp_path / "model.safetensors", "-o", tmp_path / "x.safetensors", *CLIP]
    assert command("sample", *flags).refused("fastvideo_inference.json declares VSA", "--sparse none")
    assert command("sample", *flags, "--sparse=none").json()["steps"] == 1


def test_a_call_takes_the_caller_s_positions_timesteps_and_condition_rows(tmp_path, theirs, device):
    counts = {"text": 6, "video_condition": 3, "audio_condition": 2, "audio": 4, "video": 12}
    stops = dict(zip(counts, accumulate(counts.values()), strict=True))
    places = {kind: torch.arange(stop - counts[kind], stop) for kind, stop in stops.items()}
    rows = {kind: torch.randn(count, 96 if "video" in kind else 32) for kind, count in counts.items()}
    text, positions = torch.randn(6, tiny_h3.TEXT_WIDTH), torch.rand(27, 3) * 30
    tags = torch.tensor([1, 0, 0, 1, 1, 1, *[0] * 3, *[2] * 6, *[0] * 12])
    model = halfbyte.load(tiny_h3.save_as(theirs, "single", tmp_path), device=device, dtype="f32", precision="w4a16")
    layout = {
        "text": text,
        "text_tags": tags[:6],
        "position_ids": positions,
        "segments": [(stop - counts[kind], stop, kind) for kind, stop in stops.items()],
        "latent_shape": (2, 4, 6),
        "conditions": [rows["video_condition"], rows["audio_condition"]],
    }
    velocity = model.velocity(**layout)

    def error(their_times, **how):
        ours = velocity(rows["video"], rows["audio"], 0.8, **how)
        joined = [
            [torch.cat([parts[f"{stream}_condition"], parts[stream]]) for stream in ("video", "audio")]
            for parts in (rows, places)
        ]
        with torch.no_grad():
            inputs = [part[None] for part in (*joined[0], text)]
            out = theirs(*inputs, *their_times.unique(return_inverse=True), tags, positions, *joined[1], places["text"])
        return max(distance(ours[0], out.sample[0, 3:]), distance(ours[1], out.audio_sample[0, 2:]))

    by_stream = torch.tensor([0.2, 0.999, 1, 0.5, 0.2]).repeat_interleave(torch.tensor(list(counts.values())))
    assert error(by_stream) <= F32_BOUND
    velocity.prepare([0.9, 0.8])
    assert error(by_stream) <= F32_BOUND
    by_row = torch.rand(27)
    assert error(by_row, timesteps=by_row) <= F32_BOUND

    for change, words in [
        ({"conditions": []}, "0 of 2 conditions"),
        ({"latent_shape": (2, 4, 4)}, "8 of video"),
        ({"segments": layout["segments"][::-1]}, "segment 0"),
        ({"text": text[:5], "text_tags": None}, "5 rows"),
    ]:
        with pytest.raises(halfbyte.Error, match=words):
            model.velocity(**layout | change)
    for wrong in (by_row * math.nan, by_row[1:], by_row[:0]):
        with pytest.raises(halfbyte.Error, match="timesteps"):
            velocity(rows["video"], rows["audio"], 0.8, timesteps=wrong)
    gains = {"blocks.0.norm1.diff": torch.ones(tiny_h3.HIDDEN)}
    model.load_lora(tiny_h3.save(gains, tmp_path / "gains.safetensors"))
    with pytest.raises(halfbyte.Error, match="LoRAs have changed"):
        velocity(rows["video"], rows["audio"], 0.8)


def test_a_block_with_sol_reports_its_density(base, device):
    model = halfbyte.load(base, device=device)
    sequence = {"position_ids": torch.rand(640, 3), "timesteps": [0.5], "segments": [[0, 64, 1], [64, 640, 0]]}
    block = model.block(0, **sequence, sol_tau=100)
    for _ in range(2):
        block(torch.randn(640, 256))
        # The prefix's row and column of pairs, and the three middle diagonals of the other nine blocks.
        assert block.density == (19 + 9 + 2 * 8) / 100


def test_an_adapter_s_schedule_is_followed_while_it_is_active(tmp_path, base):
    factors = {
        "blocks.0.mlp.fc2.lora_A.weight": torch.ones(1, 512),
        "blocks.0.mlp.fc2.lora_B.weight": torch.ones(256, 1),
    }
    model = halfbyte.load(base, device="cpu")
    for name, levels in (("a", "1,0.7,0.15,0"), ("b", "1,0.5,0")):
        model.load_lora(tiny_h3.save(factors, tmp_path / f"{name}.safetensors", {"base_schedule": levels}))
    with pytest.raises(halfbyte.Error, match=r"a\.safetensors and .*b\.safetensors were distilled for different"):
        model.plan(**SMALL)
    model.set_loras({"a": 0.01, "b": 0})
    declared, given = model.sample(**SMALL), model.sample(**SMALL, sigmas=[1, 0.7, 0.15], sampler="euler")
    assert (declared["sigmas"], declared["steps"]) == ([1, 0.7, 0.15], 3)
    assert (declared["video"] == given["video"]).all()
    assert model.sample(**SMALL, schedule="linspace", steps=2)["schedule"] == "linspace"


@pytest.mark.parametrize(
    ("release", "gated", "expected"),
    [
        ("FastVideo/FastVideo-FastH3-Dense-4-step-v1", False, ([0.999, 0.749, 0.5, 0.25], 12, None)),
        ("FastVideo/FastVideo-FastH3-4-step-v1.1", True, ([0.999, 0.749, 0.5, 0.25], 12, 0.9)),
        (
            "FastVideo/FastVideo-FastH3-8-Step-V2",
            True,
            ([0.999, 0.874, 0.749, 0.624, 0.5, 0.375, 0.25, 0.125], 10, 0.8),
        ),
        ("someone/FastVideo-FastH3-4-step-v1-style", False, (None, 12, None)),
    ],
)
def test_a_lora_that_names_its_fasth3_release_runs_on_that_schedule(tmp_path, base, release, gated, expected):
    gates = {f"blocks.{index}.attn.to_gate_compress.set_weight": torch.zeros(384, 256) for index in range(3 * gated)}
    tensors = {"transformer_blocks.0.norm1.diff": torch.zeros(256)} | gates
    lora = tiny_h3.save(tensors, tmp_path / "lora.safetensors", {"finetuned_model": release})
    report = halfbyte.load(base, device="cpu", lora=lora).sample(**SMALL)
    assert (report.get("sigmas"), report["shift_video"], report.get("vsa_sparsity")) == expected


def test_sigmas_that_are_evenly_spaced_give_the_bits_of_linspace(base):
    model = halfbyte.load(base, device="cpu")
    given, named = (
        model.sample(**SMALL, sigmas=[1, 0.75, 0.5, 0.25, 0]),
        model.sample(**SMALL, steps=4, schedule="linspace"),
    )
    assert (given["video"] == named["video"]).all()
    assert (named["sparse"], named["density"]) == ("none", 1)


def test_a_preset_runs_sparse_and_streams_its_gates(command, tmp_path, device):
    fast = tmp_path / "fast.safetensors"
    assert command("synth", "h3-tiny-fast", "-o", fast, "--layers=5").status == 0
    flags = [*CLIP, "--preset=fasth3-4step", "--device", device]
    report = command("sample", fast, "-o", tmp_path / "a.safetensors", *flags).json()
    assert (report["sparse"], report["vsa_sparsity"], report["sampler"]) == ("vsa", 0.9, "euler")
    assert (report["sigmas"], report["shift_video"]) == ([0.999, 0.749, 0.5, 0.25], 12)
    # 396 rows are 7 blocks when dense. Here 3 prefix tiles see all 15, and 12 cubes see the prefix and 2 cubes.
    assert report["density"] == pytest.approx((3 * 15 + 12 * 5) / 7**2)
    limit = report["plan"]["total_bytes"] - 1
    streamed = command("sample", fast, "-o", tmp_path / "b.safetensors", *flags, "--max-memory", limit)
    assert streamed.json()["plan"]["resident_blocks"] < 5
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


@pytest.mark.parametrize("rotated", [(), ("qkv_proj",), ("to_gate_compress",), ("qkv_proj", "to_gate_compress")])
@pytest.mark.parametrize("adapted", ["qkv_proj", "to_gate_compress"])
def test_the_gate_and_qkv_may_differ_in_format_and_loras(tmp_path, fast, device, rotated, adapted):
    def load(tensors, name, **options):
        path = tiny_h3.save(tensors, tmp_path / f"{name}.safetensors")
        return halfbyte.load(path, device=device, dtype="f32", precision="w4a16", **options)

    def replaced(tensors, layer, **parts):
        kept = {key: value for key, value in tensors.items() if not key.startswith(layer)}
        return kept | {f"{layer}.{part}": value for part, value in parts.items()}

    stored = pytest.importorskip("safetensors.torch").load_file(fast)
    marker = torch.tensor(list(b'{"format": "int8_tensorwise", "convrot": true}'), dtype=torch.uint8)
    for layer in (f"blocks.0.attn.{name}" for name in rotated):
        codes = torch.randint(-127, 128, (len(stored[f"{layer}.weight"]), 256), dtype=torch.int8)
        stored = replaced(stored, layer, weight=codes, weight_scale=torch.tensor(1e-3), comfy_quant=marker.clone())
    up, down = torch.randn(len(stored[f"blocks.0.attn.{adapted}.weight"]), 2) / 8, torch.randn(2, 256) / 8
    factors = {f"blocks.0.attn.{adapted}.lora_{name}.weight": value for name, value in (("A", down), ("B", up))}
    model, merged = load(stored, "stored", lora=tiny_h3.save(factors, tmp_path / "lora.safetensors")), stored
    for name in ("qkv_proj", "to_gate_compress"):
        weight = torch.from_numpy(model.tensor(f"blocks.0.attn.{name}.weight"))
        merged = replaced(merged, f"blocks.0.attn.{name}", weight=weight + (name == adapted and up @ down))
    ours, expected = (one.sample(**SMALL, sigmas=[1], vsa_sparsity=0) for one in (model, load(merged, "merged")))
    assert distance(ours["video"], expected["video"]) <= F32_BOUND


def test_gates_come_and_go_with_their_adapter(tmp_path, base):
    gates = {f"blocks.{index}.attn.to_gate_compress.set_weight": torch.randn(384, 256) / 16 for index in range(3)}
    model = halfbyte.load(base, device="cpu")
    before = model.sample(**SMALL, preset="fasth3-4step")
    model.load_lora(tiny_h3.save(gates, tmp_path / "gates.safetensors"))
    gated = model.sample(**SMALL, preset="fasth3-4step")
    assert (before["sparse"], gated["sparse"]) == ("none", "vsa")
    assert gated["plan"]["weight_bytes"] >= before["plan"]["weight_bytes"] + 3 * 384 * 256 * 4
    model.set_loras({"gates": 0.5})
    assert distance(model.sample(**SMALL, preset="fasth3-4step")["video"], gated["video"]) > 1e-3
    model.unload_lora("gates")
    assert (model.sample(**SMALL, preset="fasth3-4step")["video"] == before["video"]).all()


def test_fast_takes_what_suits_the_model_and_says_so(command, tmp_path, base, fast):
    flags = ["-o", tmp_path / "x.safetensors", "--width=64", "--height=64", "--frames=5", "--fast", "--device=cpu"]
    assert "--fast: exact attention, dense, the step cache" in command("sample", base, *flags).stderr
    assert "sparse with vsa, no step cache" in command("sample", fast, *flags, "--preset=fasth3-4step").stderr
    model = halfbyte.load(base, device="cpu")
    assert model._job({"fast": True}, None).settings["sparse"] == "sol"
    plain = halfbyte.load(base, kernels="reference")
    assert "sparse" not in plain._job({"fast": True}, None).settings
    assert plain._job({"fast": True, "sol_tau": 2}, None).settings["sparse"] == "sol"
    assert "sparse" not in model._job({"sparse": "sol", "frames": 22}, None).settings  # under 12,288 rows


@pytest.mark.gpu
def test_fast_takes_sol_and_8_bit_attention_on_a_gpu(base):
    model = halfbyte.load(base, device="cuda")
    report = model.sample(fast=True, steps=5, frames=56)
    assert (report["sparse"], report["run"]["attention"] != "exact", "step_cache" in report) == ("sol", True, False)
    assert report["step_density"][0] == 1 > report["step_density"][1] > report["density"]
    assert "sparse" not in model._job({"fast": True, "sparse": "none"}, None).settings


def test_the_audit_separates_the_kernel_s_error_from_the_skipping(command, tmp_path, fast, device):
    flags = [*CLIP, "--sigmas=1", "--vsa-sparsity=0.8", "--dtype=bf16", "--device", device]
    outcome = command("sample", fast, "-o", tmp_path / "a.safetensors", *flags, "--audit")
    stages = outcome.json()["audit"]["stages"]
    assert "blocks.2.gate_compress" in [stage["name"] for stage in stages]
    mixed = [stage for stage in stages if stage["mode"] == "exact vsa"]
    assert len(mixed) == 3
    assert all(0 < stage["errors"]["video"] < 0.01 < 0.1 < stage["from_dense"]["video"] for stage in mixed)
    assert "furthest from dense attention" in outcome.stderr
    plain = command("sample", fast, "-o", tmp_path / "b.safetensors", *flags).json()
    assert plain["density"] == outcome.json()["density"]
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


def test_check_covers_the_gate_and_both_methods(command, base, fast, device):
    gated = command("check", fast, "--layers=1", "--json", "--device", device).json()
    assert "blocks.1.gate_compress" in [stage["name"] for stage in gated["stages"]]
    assert gated["run"]["sparse"] == "vsa"
    assert (
        command("check", base, "--layers=1", "--sparse=sol", "--json", "--device", device).json()["run"]["sparse"]
        == "sol"
    )


@pytest.mark.parametrize(
    ("gated", "flags", "words"),
    [
        (True, [], ["fasth3-v2", "fasth3-4step"]),
        (True, ["--steps=8"], ["fasth3-v2", "schedule"]),
        (True, ["--sigmas=1,0.5"], ["fasth3-v2", "--vsa-sparsity"]),
        (True, ["--preset=fasth3-v2", "--steps=4"], ["8 noise levels"]),
        (True, ["--preset=fasth3-v2", "--sparse=none"], ["trained with VSA"]),
        (True, ["--preset=fasth3-v2", "--sparse=sol"], ["trained with VSA"]),
        (True, ["--preset=fasth3-v2", "--step-cache"], ["distilled"]),
        (True, ["--preset=fasth3-v2", "--vsa-sparsity=1"], ["under 1"]),
        (False, ["--sparse=vsa"], ["to_gate_compress"]),
        (False, ["--sol-tau=2"], ["--sparse sol"]),
        (False, ["--sparse=sol", "--sol-tau=nan"], ["tau"]),
        (False, ["--step-cache=0"], ["threshold"]),
        (False, ["--sigmas=999,500"], ["at most 1"]),
        (False, ["--sigmas=0.5,1"], ["must fall"]),
        (False, ["--sigmas=1,0.5", "--schedule=simple"], ["not both"]),
    ],
)
def test_what_contradicts_the_model_is_refused(command, tmp_path, base, fast, gated, flags, words):
    assert command("sample", fast if gated else base, "-o", tmp_path / "x.safetensors", *flags).refused(*words)


@pytest.mark.parametrize(
    ("declared", "word"),
    [({"vsa_tile_size": 128}, "Omni"), ({"attention_backend": "VSA2_H3"}, "vsa2"), ({"guidance_scale": 4}, "guidance")],
)
def test_a_folder_of_another_variant_is_refused_by_name(command, tmp_path, fast, declared, word):
    (tmp_path / "fastvideo_inference.json").write_text(json.dumps(declared))
    (tmp_path / "model.safetensors").symlink_to(fast)
    flags = ["-o", tmp_path / "x.safetensors", "--preset=fasth3-v2"]
    assert command("sample", tmp_path / "model.safetensors", *flags).refused(word)


def test_fastvideo_s_packed_export_is_refused_by_name(command, tmp_path, theirs):
    folder, tensors = tmp_path / "transformer", theirs.state_dict()
    packed = {"transformer_blocks.0.ff.fc_out::_nvfp4_weight": torch.zeros(128, 64, dtype=torch.uint8)}
    del tensors["transformer_blocks.0.ff.net.2.weight"]
    tiny_h3.save(tensors, folder / "diffusion_pytorch_model.safetensors")
    tiny_h3.save(packed, folder / "nvfp4_weights.safetensors")
    assert command("sample", folder, "-o", tmp_path / "x.safetensors").refused("FastVideo's packed format", "ComfyUI")


def test_a_gated_model_cannot_be_trained(command, tmp_path, fast):
    assert command("train", fast, "--probe", "-o", tmp_path / "out").refused("FastH3", "to_gate_compress")
