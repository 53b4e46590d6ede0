"""Block-sparse attention through `halfbyte.torch.attention`, against its formulas in float64."""

import math
import sys

import pytest

import halfbyte

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
hb = pytest.importorskip("halfbyte.torch")

BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 4e-3}  # bf16 rounds the weights, Sol's means and the result


def heads(tokens, count=2, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(tokens)
    return torch.randn(3, tokens, count, 128, generator=generator).to(device, dtype)


def error(actual, expected):
    return ((actual.double().cpu() - expected).norm() / expected.norm()).item()


def by_token(blocks, tokens):
    return blocks.repeat_interleave(64, -2).repeat_interleave(64, -1)[..., :tokens, :tokens]


def sol(q, k, v, tau, prefix_rows):
    """One head. Each key of a skipped block is replaced by the block's mean, and so is its value."""
    means = [torch.stack([block.mean(0) for block in x.split(64)]) for x in (q, k, v)]
    spread = means[1] - means[1].mean(0)
    index = torch.arange(len(spread))
    floor = 1e-6 * 128 * math.log(2) ** 2  # NVIDIA adds 1e-6 to the variance of scaled base-2 logits
    listed = means[0] @ spread.T > tau * (means[0].square() @ spread.square().mean(0) + floor).sqrt()[:, None]
    listed |= ((index[:, None] - index).abs() <= 1) | (torch.minimum(index[:, None], index) * 64 < prefix_rows)
    assert 0 < listed.double().mean() < 0.8
    exact = by_token(listed, len(q))
    k_means, v_means = (x.repeat_interleave(64, 0)[: len(q)] for x in means[1:])
    weights = (torch.where(exact, q @ k.T, q @ k_means.T) / 128**0.5).softmax(-1)
    return (weights * exact) @ v + (weights * ~exact) @ v_means


@pytest.mark.parametrize("dtype", BOUNDS)
def test_sol_follows_its_formula(device, dtype):
    qkv = heads(838, dtype=dtype, device=device)
    expected = torch.stack([sol(*head, 0.75, 70) for head in qkv.double().cpu().unbind(2)], 1)
    assert error(hb.attention(*qkv, sparse="sol", tau=0.75, prefix_rows=70), expected) <= BOUNDS[dtype]


@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_mask_of_blocks_is_masked_attention_and_an_empty_list_gives_zeros(device, dtype):
    qkv = heads(300, dtype=dtype, device=device)
    blocks = torch.rand(2, 2, 5, 5, generator=torch.Generator().manual_seed(0)) < 0.5
    blocks[1, 0, 2] = False
    q, k, v = qkv.double().cpu().transpose(1, 2)
    weights = (q @ k.mT / 128**0.5).masked_fill(~by_token(blocks, 300), -torch.inf).softmax(-1).nan_to_num()
    out = hb.attention(*qkv[:, None].expand(-1, 2, -1, -1, -1), blocks=blocks)
    assert error(out, (weights @ v).transpose(1, 2)) <= BOUNDS[dtype]
    assert not out[1, 128:192, 0].any()


def test_a_prefix_past_the_end_is_dense_and_a_batch_may_be_empty():
    qkv = heads(300)
    dense = torch.nn.functional.scaled_dot_product_attention(*qkv.double().transpose(1, 2)).transpose(0, 1)
    assert error(hb.attention(*qkv, sparse="sol", prefix_rows=sys.maxsize), dense) <= BOUNDS[torch.float32]
    assert hb.attention(*qkv[:, None][:, :0], sparse="sol").shape == (0, 300, 2, 128)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sparse": "vsa"}, 'must be "sol"'),
        ({"tau": 2.0}, 'need sparse="sol"'),
        ({"sparse": "sol", "prefix_rows": -1}, "must not be negative"),
        ({"sparse": "sol", "tau": float("nan")}, "must be finite"),
        ({"blocks": torch.ones(2, 2, 2)}, "torch.bool"),
        ({"blocks": [[[True]]]}, "a tensor"),
        ({"blocks": torch.ones(0, 2, 2, dtype=torch.bool)}, "empty"),
        ({"blocks": torch.ones(2, 2, 3, dtype=torch.bool)}, r"must be \[2, 2, 2\]"),
        ({"blocks": torch.ones(2, 2, 2, dtype=torch.bool), "sparse": "sol"}, "either"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(halfbyte.Error, match=words):
        hb.attention(*heads(100), **options)
