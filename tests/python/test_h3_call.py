"""What another runtime needs of `H3Model`: a model call's hooks and streams, LoRAs from arrays, and its memory."""

import pytest

import halfbyte
from halfbyte import _cli

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
files = pytest.importorskip("safetensors.torch")

F32_BOUND = 5e-5  # both sides are float32, so only the order of sums differs
SEGMENTS = [(0, 6, "text"), (6, 9, "video_condition"), (9, 11, "audio_condition"), (11, 15, "audio"), (15, 27, "video")]
IN_VIDEO, IN_AUDIO = torch.tensor([*range(6, 9), *range(15, 27)]), torch.arange(9, 15)
TAGS = torch.tensor([1] * 6 + [0] * 3 + [2] * 6 + [0] * 12)


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


VIDEO, AUDIO, POSITIONS, TIMES = draw(15, 96), draw(6, 32), draw(27, 3) * 10, draw(27).sigmoid()


def velocity_of(model, **options):
    text = draw(6, model.info["text_width"])
    layout = {"position_ids": POSITIONS, "segments": SEGMENTS, "latent_shape": (2, 4, 6), "conditions": None}
    return model.velocity(text=text, **layout, **options)


def joined(streams):
    return torch.cat([torch.from_dlpack(stream).flatten() for stream in streams])


def run(velocity, device="cpu", **how):
    return joined(velocity(VIDEO.to(device), AUDIO.to(device), 0.5, timesteps=TIMES, **how)).cpu()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("call")
    for preset in ("h3-tiny", "h3-tiny-lora"):
        assert _cli.main(["synth", preset, "-o", str(folder / f"{preset}.safetensors"), "--layers", "6"]) == 0
    return folder


@pytest.fixture
def model(folder, device):
    return halfbyte.load(folder / "h3-tiny.safetensors", device=device)


@pytest.mark.parametrize("way", ["additions", "wrap_block"])
def test_rows_added_after_a_block_give_diffusers_result_for_every_token(tmp_path, device, way):
    import tiny_h3

    theirs, addition = tiny_h3.make_model(), draw(27, tiny_h3.HIDDEN)
    model = halfbyte.load(tiny_h3.save_as(theirs, "single", tmp_path), device=device, dtype="f32", precision="w4a16")

    def wrap_block(index, hidden, run_block):
        run_block()
        if index == 0:
            torch.from_dlpack(hidden).add_(addition.to(device))

    ours = run(velocity_of(model), device, **{way: {0: addition} if way == "additions" else wrap_block})
    theirs.transformer_blocks[0].register_forward_hook(lambda _, __, out: out + addition)
    inputs = (VIDEO[None], AUDIO[None], draw(6, tiny_h3.TEXT_WIDTH)[None], *TIMES.unique(return_inverse=True), TAGS)
    expected = theirs(*inputs, POSITIONS, IN_VIDEO, IN_AUDIO, torch.arange(6), return_dict=False)
    assert distance(ours, joined(expected)) <= F32_BOUND


def test_a_callback_stops_a_call_and_the_next_is_unharmed(model, device):
    velocity, seen = velocity_of(model), []
    before = run(velocity, device)

    def on_block(done, total):
        seen.append((done, total))
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(velocity, device, on_block=on_block)
    assert seen == [(1, 6), (2, 6)]
    assert torch.equal(run(velocity, device), before)


def test_hooks_that_do_not_fit_are_refused(model):
    velocity, kept = velocity_of(model), []
    for how, words in [
        ({"additions": {6: draw(27, 256)}}, "block 6, but the last is 5"),
        ({"additions": {0: draw(26, 256)}}, r"\[26, 256\], but its output is \[27, 256\]"),
        ({"wrap_block": lambda _, hidden, run_block: kept.append(run_block) or hidden}, "in place"),
        ({"adaln": (draw(6 * 3, 6 * 256), draw(1, 512))}, "27 distinct timesteps"),
    ]:
        with pytest.raises(halfbyte.Error, match=words):
            run(velocity, **how)
    with pytest.raises(halfbyte.Error, match="until wrap_block returns"):
        kept[0]()


@pytest.mark.gpu
def test_a_call_is_ordered_with_the_caller_s_stream(folder):
    velocity = velocity_of(halfbyte.load(folder / "h3-tiny.safetensors", device="cuda", precision="w4a16"))

    def late(target, values):
        """Work that would end after the model's, unless that waits."""
        torch.cuda._sleep(50_000_000)
        return target.copy_(values)

    def double(_, hidden, run_block):
        run_block()
        rows = torch.from_dlpack(hidden)
        late(rows, 2 * rows)

    expected = run(velocity, "cuda", wrap_block=double)
    source, video, audio = VIDEO.cuda(), torch.zeros_like(VIDEO).cuda(), AUDIO.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        how = {"timesteps": TIMES, "stream": stream.cuda_stream, "wrap_block": double}
        result = joined(velocity(late(video, source), audio, 0.5, **how))
        assert result.is_cuda
        assert torch.equal(result.cpu(), expected)


def test_a_lora_from_arrays_is_a_copy_of_the_same_lora_from_a_file(model, folder, device):
    base, path = run(velocity_of(model)), folder / "h3-tiny-lora.safetensors"
    from_file = model.load_lora(path, name="file", strength=0.7, alpha=32)
    expected = run(velocity_of(model))
    model.unload_lora("file")
    arrays = {key: tensor.to(device, copy=True) for key, tensor in files.load_file(path).items()}
    assert model.load_lora(arrays, name="arrays", strength=0.7, alpha=32)["groups"] == from_file["groups"]
    for tensor in arrays.values():
        tensor.zero_()
    assert torch.equal(run(velocity_of(model)), expected)
    assert not torch.equal(base, expected)

    for wrong, words in [
        ({}, "wrong holds no tensors"),
        ({"blocks.9.norm1.diff": draw(256)}, r"bind to nothing.*blocks\.9\.norm1\.diff"),
        ({"blocks.0.norm1.diff": draw(256) / 0}, "NaN or infinity"),
        ({"blocks.0.norm1.diff": draw(256).int()}, "is I32"),
    ]:
        with pytest.raises(halfbyte.Error, match=words):
            model.load_lora(wrong, name="wrong")
    with pytest.raises(halfbyte.Error, match="needs a name"):
        model.load_lora(arrays)
    assert model.loras == {"arrays": 0.7}


def test_weights_keep_to_their_limit_and_give_the_same_bits(model):
    expected, sizes = run(velocity_of(model)), model.memory()
    assert sizes["resident_blocks"] == 6
    limit = sizes["weight_bytes"] - 1
    for most, bound in [(limit, limit), (0, sizes["least_weight_bytes"]), (None, sizes["weight_bytes"])]:
        model.place(most)
        placed = model.memory()
        assert 0 < placed["held_bytes"] <= placed["placed_weight_bytes"] <= bound
        assert torch.equal(run(velocity_of(model)), expected)
        assert model.memory()["resident_blocks"] == placed["resident_blocks"]
        assert (placed["resident_blocks"] == 6) == (most is None)
    with pytest.raises(halfbyte.Error, match="cannot be -1 bytes"):
        model.place(-1)


def test_a_released_model_holds_nothing_and_runs_again(model, folder, device):
    model.load_lora(folder / "h3-tiny-lora.safetensors")
    velocity = velocity_of(model)
    results = velocity(VIDEO.to(device), AUDIO.to(device), 0.5, timesteps=TIMES)
    busy = model.memory(27, 6)
    # A `Velocity` keeps one of the arena's smallest chunks for its own tensors.
    assert busy["weight_bytes"] < busy["held_bytes"] <= busy["weight_bytes"] + busy["work_bytes"] + 2**22
    model.release()
    assert model.memory()["held_bytes"] <= 2**22
    assert torch.equal(run(velocity), joined(results).cpu())
    del velocity
    model.release(keep_weights=True)
    assert model.memory()["resident_blocks"] == 6
    model.release()
    assert model.memory()["held_bytes"] == 0


def test_the_fastest_attention_is_8_bit_only_on_a_gpu(model, device):
    model.set_attention("exact")
    model.set_attention("fastest")
    assert (velocity_of(model).report["attention"] == "exact") == (device != "cuda")


def test_sol_leaves_as_many_leading_blocks_dense_as_it_is_asked_to(tmp_path, device):
    assert _cli.main(["synth", "h3-tiny", "-o", str(tmp_path / "model.safetensors"), "--layers", "1"]) == 0
    model, rows = halfbyte.load(tmp_path / "model.safetensors", device=device), 12288  # from where Sol starts
    layout = {
        "text": draw(6, model.info["text_width"]),
        "position_ids": draw(10 + rows, 3),
        "segments": [(0, 6, "text"), (6, 10, "audio"), (10, 10 + rows, "video")],
        "latent_shape": (3, 128, 128),
    }

    def result(**options):
        return joined(model.velocity(**layout, steps=4, **options)(draw(rows, 96), draw(4, 32), 0.5, step=3))

    dense = result(sparse="none")
    assert torch.equal(result(sparse="sol", sol_dense_blocks=1), dense)
    assert not torch.equal(result(sparse="sol", sol_dense_blocks=0), dense)
    with pytest.raises(halfbyte.Error, match="sol_dense_blocks must be 0 or more"):
        result(sparse="sol", sol_dense_blocks=-1)
