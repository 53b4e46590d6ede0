"""halfbyte.torch's operators and `Linear`, against float64 formulas."""

import copy
import io

import numpy as np
import pytest

import checkpoint_files as files
import halfbyte
import tiny_rotated
from test_paroquant import dense_weight
from tiny_language import relative_error

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
hb = pytest.importorskip("halfbyte.torch")
functional = torch.nn.functional

QKV = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
DOWN = "model.layers.0.mlp.down_proj"
# f32 sums of a few hundred terms; bf16 rounds up to four times, by 2^-9 each.
BOUNDS = {torch.float32: 2e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}
RECIPES = [{}, {"precision": "w4a4"}, *({"recipe": name} for name in ("int8-block", "int8-hadamard", "e4m3-token"))]


def error(actual, expected) -> float:
    return relative_error(*(torch.as_tensor(x).detach().double().cpu().numpy() for x in (actual, expected)))


def normal(*shape, device="cpu", dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    return tiny_rotated.write(tmp_path_factory.mktemp("rotated"), "paroquant", attention_bias=True)


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    return tiny_rotated.write(tmp_path_factory.mktemp("nvfp4"), "modelopt", attention_bias=True)


@pytest.fixture
def qkv(rotated, device):
    return hb.Linear.from_checkpoint(rotated, QKV, precision="w4a8", device=device)


@pytest.mark.parametrize("name", [name for name in files.SAMPLES if "stack" not in name and "gpt-oss" not in name])
def test_output_and_gradient_are_the_dense_layers_in_every_dialect(tmp_path, device, name):
    sample = files.SAMPLES[name][0]()
    layer = hb.Linear.from_checkpoint(sample.write(tmp_path / "model"), sample.layer, device=device)
    weight = torch.from_numpy(sample.weight)
    x, dy = normal(2, 3, weight.shape[1], device=device).requires_grad_(), normal(2, 3, len(weight), seed=1)
    y = layer(x)
    y.backward(dy.to(device))
    bias = 0 if layer.bias is None else layer.bias.cpu()
    assert error(y, x.cpu().double() @ weight.T + bias) <= 2e-6
    assert error(x.grad, dy.double() @ weight) <= 2e-6
    assert error(layer.dequantize(), weight) <= 2e-7


@pytest.mark.parametrize("dtype", BOUNDS)
def test_merged_rotated_layers_have_the_dense_layers_gradients(rotated, device, dtype):
    tensors = files.read_tensors(rotated)
    weight = torch.from_numpy(np.concatenate([dense_weight(tensors, name) for name in QKV]))
    layer = hb.Linear.from_checkpoint(rotated, QKV).to(device)
    layer.bias.requires_grad_()
    x, dy = normal(37, 256, device=device, dtype=dtype).requires_grad_(), normal(37, 512, dtype=dtype, seed=1)
    y = layer(x)
    y.backward(dy.to(device))
    assert y.dtype == x.grad.dtype == dtype
    assert error(y, x.cpu().double() @ weight.T + layer.bias.cpu()) <= BOUNDS[dtype]
    assert error(x.grad, dy.double() @ weight) <= BOUNDS[dtype]
    assert error(layer.bias.grad, dy.double().sum(0)) <= 2e-6
    assert error(layer.dequantize(), weight) <= 2e-6


@pytest.mark.parametrize("options", RECIPES, ids=str)
def test_every_recipe_gives_the_native_layers_bits(nvfp4, rotated, device, options):
    x = normal(5, 256, device=device, dtype=torch.bfloat16)
    for model in (nvfp4, rotated):
        native = halfbyte.load(model, device=device, dtype="bf16", **options or {"precision": "w4a16"})
        layer = hb.Linear.from_checkpoint(model, QKV, device=device, **options)
        assert np.array_equal(layer(x).float().cpu(), native.layer(*QKV)(x.float().cpu().numpy()))
        assert torch.equal(layer(layer.prepare(x)), layer(x))
        arguments = ("plain", x, None, None, 0.0, layer.weight, layer.layout)
        torch.library.opcheck(torch.ops.halfbyte.prepare, arguments, test_utils=("test_schema", "test_faketensor"))


def test_the_ranks_shares_make_up_the_layer(rotated):
    x = normal(3, 512)
    whole = hb.Linear.from_checkpoint(rotated, DOWN)(x)
    by_outputs, by_inputs = (
        [hb.Linear.from_checkpoint(rotated, DOWN, rank=rank, tp=2, split=split) for rank in (0, 1)]
        for split in ("outputs", "inputs")
    )
    assert torch.equal(torch.cat([share(x) for share in by_outputs], -1), whole)
    assert error(sum(share(half) for share, half in zip(by_inputs, x.chunk(2, -1), strict=True)), whole) <= 2e-6


def rms(x, gain):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


def test_producers_equal_their_formulas(rotated, device):
    layer = hb.Linear.from_checkpoint(rotated, QKV, device=device)
    wide = normal(2, 3, 512, device=device)
    x, other = wide.chunk(2, -1)
    gain = normal(256, device=device, seed=1)
    added, total = layer.prepare_add_norm(x, other, gain, 1e-6)
    heads = rms(x.unflatten(-1, (2, 128)), gain[:128]).flatten(-2)
    for prepared, rows in [
        (layer.prepare_norm(x, gain, 1e-6), rms(x, gain)),
        (added, rms(x + other, gain)),
        (layer.prepare_swiglu(wide), functional.silu(x) * other),
        (layer.prepare_gate(x, other), x * other.sigmoid()),
        (layer.prepare_gated_norm(x, other, gain[:128], 1e-6), heads * functional.silu(other)),
    ]:
        assert error(layer(prepared), layer(rows)) <= 2e-6
    assert torch.equal(total, x + other)


def paged_cache(pages, page_rows, seed):
    """Bytes in vLLM's order, in pages that lie apart, and the rows that they stand for."""
    codes = (normal(pages, page_rows, 448, seed=seed) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    turned = normal(pages, page_rows, 64, dtype=torch.bfloat16, seed=seed + 1)
    exponents = torch.randint(119, 122, (pages, page_rows, 8), generator=torch.Generator().manual_seed(seed))
    values = torch.cat([codes.view(torch.uint8), turned.view(torch.uint8)], -1)
    stored = torch.cat([values.flatten(1), exponents.byte().flatten(1)], 1)
    scales = 2.0 ** (exponents[..., :7] - 127).repeat_interleave(64, -1)
    rows = torch.cat([codes.double() * scales, turned.double()], -1).flatten(0, 1)
    return functional.pad(stored, (0, -stored.shape[1] % 576)), rows


def sparse_case(device, dtype):
    arguments = {"q": normal(3, 1, 64, 512, device=device, dtype=dtype), "sinks": normal(64, device=device)}
    arguments["sinks"][0] = -torch.inf
    visible = [[] for _ in range(3)]
    for prefix, page_rows, lengths in [("", 16, [40, 7, 1]), ("extra_", 2, [0, 40, 3])]:
        padded, rows = paged_cache(64 // page_rows, page_rows, seed=page_rows)
        indices = torch.randint(64, (3, 1, 40), generator=torch.Generator().manual_seed(2), dtype=torch.int32)
        indices[:, :, 2] = -1
        arguments[prefix + "cache"] = padded.to(device)[:, : page_rows * 584].unflatten(1, (page_rows, 1, 584))
        arguments[prefix + "indices"] = indices.to(device)
        arguments[prefix + "lengths"] = torch.tensor(lengths, dtype=torch.int32, device=device)
        for seen, chosen, length in zip(visible, indices[:, 0], lengths, strict=True):
            seen += [rows[index] for index in chosen[:length] if index >= 0]
    return arguments, [torch.stack(seen) for seen in visible]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_attention_reads_two_paged_caches(device, dtype):
    arguments, visible = sparse_case(device, dtype)
    out = hb.sparse_attention(**arguments)
    for q, rows, actual in zip(arguments["q"].cpu().double(), visible, out, strict=True):
        logits = torch.cat([q[0] @ rows.T / 512**0.5, arguments["sinks"].cpu()[:, None]], -1)
        assert error(actual[0], logits.softmax(-1)[:, :-1] @ rows) <= BOUNDS[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_equals_torchs_on_slices_of_one_tensor(device, dtype):
    q, k, v = normal(2, 70, 8, 128, device=device, dtype=dtype).split([4, 2, 2], dim=2)
    theirs = functional.scaled_dot_product_attention(
        *(x.cpu().double().transpose(1, 2) for x in (q, k, v)), enable_gqa=True
    )
    assert error(hb.attention(q, k, v), theirs.transpose(1, 2)) <= BOUNDS[dtype]


def test_opcheck_passes(qkv, nvfp4, device):
    ops, packed = torch.ops.halfbyte, (qkv.weight, qkv.layout)
    x, gain = normal(2, 3, 256, device=device, dtype=torch.bfloat16), normal(256, device=device)
    prepared = qkv.prepare(x)
    table = hb.Linear.from_checkpoint(nvfp4, DOWN, device=device)
    sparse, _ = sparse_case(device, torch.bfloat16)
    order = ["q", "cache", "indices", "sinks", "lengths", "extra_cache", "extra_indices", "extra_lengths"]
    for operator, arguments in [
        (ops.linear, (x.clone().requires_grad_(), *packed, qkv.bias.clone().requires_grad_())),
        (ops.linear_backward, (normal(3, 512, device=device), *packed)),
        (ops.prepare, ("add_norm", x, x + 1, gain, 1e-6, *packed)),
        (ops.linear_prepared, (*prepared[1:4], x.dtype, *packed, qkv.bias)),
        (ops.embedding, (torch.tensor([[3, 255]], device=device), table.weight, table.layout)),
        (ops.attention, (*normal(3, 9, 2, 128, device=device).unbind(), "exact")),
        (ops.sparse_attention, tuple(sparse[name] for name in order)),
    ]:
        torch.library.opcheck(operator, arguments)


def test_it_compiles_as_one_graph_for_any_number_of_rows(qkv, device):
    gain = normal(256, device=device)

    def block(x):
        y = qkv(x)
        prepared, total = qkv.prepare_add_norm(x.detach(), x.detach(), gain, 1e-6)
        q, k, v = qkv(prepared).unflatten(-1, (4, 128)).split([2, 1, 1], dim=1)
        return y[:, :256] + hb.attention(q, k, v).flatten(1) + total

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 40):
        x = normal(rows, 256, device=device).requires_grad_()
        actual, expected = compiled(x), block(x)
        assert torch.equal(actual, expected)
        assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)))


def test_a_plain_call_goes_around_the_operator_with_the_same_bits(qkv, device):
    x = normal(2, 3, 256, device=device, dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = qkv(x)
    assert "halfbyte::linear" not in {event.name for event in profile.events()}
    assert torch.equal(y, qkv(qkv.prepare(x)))


def test_tracers_and_transforms_still_see_the_operator(qkv, device):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other = normal(2, 3, 256, device=device), normal(2, 3, 256, device=device, seed=1)
    with torch.no_grad():
        for traced in (make_fx(qkv)(x), torch.export.export(qkv, (x,)).module(), torch.vmap(qkv)):
            assert error(traced(other), qkv(other)) <= 2e-6


def test_a_call_reads_the_weight_and_bias_that_the_layer_has_now(nvfp4, device):
    first, second = (hb.Linear.from_checkpoint(nvfp4, name, device=device) for name in QKV[1:])
    x = normal(1, 256, device=device)
    assert not torch.equal(first(x), second(x))
    first.weight.data, first.layout = second.weight.data.clone(), second.layout
    first.bias.data.copy_(second.bias)
    assert torch.equal(first(x), second(x))


def test_any_number_of_torchs_threads_gives_the_same_bits(nvfp4):
    layer, x, usual = hb.Linear.from_checkpoint(nvfp4, QKV), normal(70, 256), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(layer(x))
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(result, results[0]) for result in results[1:])


def test_autocast_chooses_the_dtype(qkv, device):
    x = normal(4, 256, device=device).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = qkv(x)
    assert torch.equal(y, qkv(x.bfloat16()))
    y.relu_().sum().backward()
    assert x.grad.dtype == torch.float32


def test_moving_copying_and_saving_keep_every_bit(qkv, nvfp4, device):
    qkv.bias.data = qkv.bias.bfloat16().float()
    x = normal(4, 256, device=device)
    expected = qkv(x)
    twin = copy.deepcopy(qkv).to("cpu", torch.bfloat16).to(device)
    assert twin.weight.data_ptr() != qkv.weight.data_ptr()
    assert torch.equal(twin(x), expected)
    assert copy.deepcopy(qkv).to("meta")(x.to("meta")).shape == expected.shape

    saved = io.BytesIO()
    torch.save(qkv.state_dict(), saved)
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    other = hb.Linear.from_checkpoint(nvfp4, QKV, device=device)
    other.load_state_dict(state)
    assert torch.equal(other(x), expected)
    assert torch.equal(hb.Linear(**state)(x), expected)
    assert "format=mxfp4, recipe=e4m3-token" in repr(other)


def test_any_strides_and_no_rows(qkv, device):
    x = normal(256, 9, device=device, dtype=torch.bfloat16).T
    odd = functional.pad(x, (1, 2))[:, 1:-2]
    for view in (x, odd, x[:1].expand(9, -1), x[0]):
        assert error(qkv(view), qkv(view.contiguous())) <= 2e-3  # kernels may differ, and with them the last bit
    assert qkv(x[:0]).shape == qkv(qkv.prepare(x[:0])).shape == (0, 512)


def test_what_cannot_be_right_is_refused(qkv, rotated, device):
    x, down = normal(2, 256, device=device), hb.Linear.from_checkpoint(rotated, DOWN, device=device)
    for words, call in {
        "last axis of 256": lambda: qkv(x[:, 1:]),
        "not torch.float64": lambda: qkv(x.double()),
        "another layer": lambda: down(qkv.prepare(x)),
        "second operand": lambda: qkv.prepare_gate(x, x[:1]),
        "not the weight of a packed layer": lambda: qkv.load_state_dict({"weight": x}),
        r"packed layer of \[256, 512\]": lambda: qkv.load_state_dict(down.state_dict()),
        "layout needs more": lambda: torch.ops.halfbyte.linear(x, qkv.weight[:256], qkv.layout, None),
        "the bias is": lambda: torch.ops.halfbyte.linear(x, qkv.weight, qkv.layout, qkv.bias[1:]),
        "with k and v alike": lambda: hb.attention(x, x, x),
        "must be bytes": lambda: hb.sparse_attention(x.view(1, 1, 512), x, x, x),
    }.items():
        with pytest.raises(halfbyte.Error, match=words):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("precision", ["w4a16", "w4a8"])
def test_a_graph_replays_between_eager_calls_even_if_it_was_the_streams_first_call(rotated, rows, precision):
    layer = hb.Linear.from_checkpoint(rotated, QKV, precision=precision, device="cuda")
    x, gain = normal(rows, 256, device="cuda", dtype=torch.bfloat16), normal(256, device="cuda")

    def step():
        return layer(layer.prepare_norm(x, gain + x[0], 1e-6)) + layer(x)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        y = step()
    for seed in range(1, 4):
        x.copy_(normal(rows, 256, seed=seed))
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.replay()
        torch.cuda.current_stream().wait_stream(stream)
        assert torch.equal(y, step())
