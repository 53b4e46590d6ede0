"""diffusers' H3 transformer from `halfbyte.torch.load`, in the native engine, against the same run layer by layer."""

import copy

import pytest

import tiny_h3
from halfbyte import _cli
from tiny_h3 import Case, distance, torch

hb = pytest.importorskip("halfbyte.torch")

F32_BOUND = 2e-5  # the same weights in float32, so only the order of sums differs
REFERRING = Case([("image", (1, 4, 4), 0), ("video", (2, 4, 6), 3), ("audio", None, 2)])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("engine"), {}
    for kind, name in {"diffusers": "packed", "pruned": "packed.safetensors"}.items():
        dense, found[kind] = tiny_h3.save_as(tiny_h3.make_model(), kind, folder), folder / name
        assert (
            _cli.main(["convert", str(dense), "-o", str(found[kind]), *["--dialect", "comfy"] * dense.is_file()]) == 0
        )
    return found


@pytest.fixture
def models(paths):
    return hb.load(paths["pruned"]), hb.load(paths["pruned"], engine=False)


@pytest.fixture
def layer_calls(monkeypatch):
    """Grows with each call to a packed layer's module."""
    calls, forward = [], hb.Linear.forward
    monkeypatch.setattr(hb.Linear, "forward", lambda *args: calls.append(1) or forward(*args))
    return calls


def arguments_of(case):
    def record(*arguments):
        found.extend(arguments)
        return tiny_h3.SimpleNamespace(sample=arguments[0], audio_sample=arguments[1])

    found = []
    case.their_velocity(record)
    return found


@torch.no_grad()
def run(model, arguments=None, **options):
    streams = model(*arguments or arguments_of(REFERRING), return_dict=False, **options)
    return torch.cat([stream.flatten() for stream in streams])


@pytest.mark.parametrize("kind", ["diffusers", "pruned"])
def test_the_engine_gives_every_token_of_a_batch_what_the_layers_do(paths, layer_calls, kind):
    arguments = arguments_of(REFERRING)
    arguments[:3] = [torch.cat([one, -one.flip(1)]) for one in arguments[:3]]
    model = hb.load(paths[kind])
    first, later = (
        run(model, arguments),
        run(model, [arguments[0] / 2, *arguments[1:3], arguments[3] / 2, *arguments[4:]]),
    )
    assert layer_calls == []
    layered = hb.load(paths[kind], engine=False)
    assert distance(first, run(layered, arguments)) <= F32_BOUND
    assert (
        distance(later, run(layered, [arguments[0] / 2, *arguments[1:3], arguments[3] / 2, *arguments[4:]]))
        <= F32_BOUND
    )
    assert layer_calls


def test_pefts_loras_follow_their_scales_and_their_training(models, layer_calls):
    peft = pytest.importorskip("peft")
    targets = ["to_k", "ff.net.0.proj", "adaln_proj.linear", "proj_out"]

    def add(model):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False))

    def train(model):
        model.transformer_blocks[0].attn.to_k.lora_B["default"].weight.data *= 3

    def swap_halves(model):
        up = model.transformer_blocks[0].ff.net[0].proj.lora_B["default"].weight.data
        up.copy_(up.roll(len(up) // 2, 0))

    last = run(models[1])
    changes = [(add, 1), (train, 1), (swap_halves, 1), (lambda _: None, 0.3)]
    for change, scale in [*changes, (lambda model: model.disable_adapters(), 1)]:
        for model in models:
            change(model)
        layer_calls.clear()
        ours = run(models[0], attention_kwargs={"scale": scale})
        assert layer_calls == []
        expected = run(models[1], attention_kwargs={"scale": scale})
        assert distance(ours, expected) <= F32_BOUND < distance(last, expected) / 10
        last = expected


def shuffled(_, arguments):
    arguments[7] = arguments[7].flip(0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model, _: model.transformer_blocks[1].norm2.weight.data.mul_(2), "weights or their types"),
        (lambda model, _: model.proj_out.bias.data[-1:].add_(1), "weights or their types"),
        (lambda model, _: model.transformer_blocks[0].attn.to_v.weight.data[7:8].bitwise_xor_(1), "weights or their"),
        (lambda model, _: model.transformer_blocks[0].register_forward_hook(lambda *given: -given[2]), "hooks"),
        (lambda model, _: model.set_submodule("token_refiner.final_norm", torch.nn.Tanh()), "final_norm has been"),
        (lambda model, _: setattr(model.transformer_blocks[0].norm1, "eps", 1.0), "norm1 has been"),
        (lambda model, _: model.set_attention_backend("native"), "backend"),
        (shuffled, "not packed"),
    ],
)
def test_a_model_that_was_changed_runs_layer_by_layer_and_says_so(models, caplog, change, words):
    run(models[0])
    results = []
    for model in models:
        arguments = arguments_of(REFERRING)
        change(model, arguments)
        results.append(run(model, arguments))
    assert torch.equal(*results)
    assert words in caplog.text


def test_gradients_copies_and_a_lost_file_do_not_depend_on_the_engine(paths, tmp_path, caplog):
    path = tmp_path / "model.safetensors"
    path.write_bytes(paths["pruned"].read_bytes())
    model = hb.load(path)
    expected = run(model)
    assert torch.equal(run(copy.deepcopy(model)), expected)
    model(*arguments_of(REFERRING)).sample.square().sum().backward()
    assert model.transformer_blocks[0].norm1.weight.grad.abs().sum() > 0
    path.unlink()
    assert distance(run(model), expected) <= F32_BOUND
    assert "has changed since it was loaded" in caplog.text


def test_a_file_that_is_overwritten_under_the_engine_leaves_the_call_to_the_layers(paths, models, tmp_path, caplog):
    path = tmp_path / "model.safetensors"
    path.write_bytes(paths["pruned"].read_bytes())
    model, arguments = hb.load(path), arguments_of(REFERRING)
    run(model, arguments)
    path.write_bytes(b"another model")
    arguments[2] = -arguments[2]  # a new prompt makes the engine read the text refiner
    assert torch.equal(run(model, arguments), run(models[1], arguments))
    assert "has changed since it was loaded" in caplog.text


@pytest.mark.gpu
def test_the_engine_follows_the_model_to_a_gpu_and_leaves_with_it(paths, layer_calls):
    model, arguments = hb.load(paths["pruned"]), arguments_of(REFERRING)
    expected = run(model, arguments)
    assert distance(run(model.cuda(), [one.cuda() for one in arguments]).cpu(), expected) <= F32_BOUND
    assert layer_calls == []
    assert model.cpu()._engine._model is None
