"""The attention operators."""

import torch
from torch import Tensor

from halfbyte._core import Error
from halfbyte.torch import _bridge

_WIDTH, _ROW_BYTES = 512, 584


@torch.library.custom_op("halfbyte::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mode: str,
    sol_tau: float | None = None,
    prefix_rows: int = 0,
    blocks: Tensor | None = None,
) -> Tensor:
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or k.shape[2] != q.shape[2]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise Error(f"attention: q, k and v are {shapes}, but must be [rows, heads, head_dim], with k and v alike")
    if q.numel() == 0:
        return q.new_empty(q.shape)
    if k.numel() == 0:
        raise Error("attention: there are queries but no keys")
    if blocks is not None and blocks.numel() == 0:
        raise Error(f"attention: blocks is {list(blocks.shape)}, which is empty")
    heads = (_bridge.rows(x, x.shape[1] * x.shape[2]) for x in (q, k, v))
    mask = None if blocks is None else blocks.to(q.device).contiguous().view(torch.uint8)
    sparsity = (sol_tau is not None, min(prefix_rows, len(q)), sol_tau or 0.0, mask)
    return _bridge.call("attention", *heads, q.shape[2], mode, *sparsity)[0].resize_(q.shape).to(q.dtype)


_attention.register_fake(lambda q, *others, **named: q.new_empty(q.shape))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mode: str = "exact",
    sparse: str | None = None,
    prefix_rows: int = 0,
    tau: float = 1.0,
    blocks: Tensor | None = None,
) -> Tensor:
    """softmax(q k^T / sqrt(head_dim)) v, in q's shape. It has no gradient.

    Each is [rows, heads, head_dim], with or without a batch axis in front; k and v may have fewer heads.
    `mode` is "exact", or on an NVIDIA GPU "int8", and from sm_89 on "int8-fp8".

    `sparse="sol"` is Sol-Attn, which skips more with a higher `tau`, and keeps the first `prefix_rows` dense.
    `blocks` is instead a boolean [heads, query blocks, key blocks] in blocks of 64, with or without the batch axis:
    each query attends the keys of its true blocks, and gives zeros if there are none.
    """
    if sparse not in (None, "none", "sol"):
        raise Error(f'attention: sparse is {sparse!r}, but must be "sol" or None')
    is_sol = sparse == "sol"
    if not is_sol and (prefix_rows, tau) != (0, 1.0):
        raise Error('attention: prefix_rows and tau need sparse="sol"')
    if prefix_rows < 0:
        raise Error(f"attention: prefix_rows is {prefix_rows}, but must not be negative")
    if blocks is not None and is_sol:
        raise Error('attention: give either blocks or sparse="sol", which chooses its own')
    if blocks is not None and (kind := blocks.dtype if isinstance(blocks, Tensor) else type(blocks)) != torch.bool:
        raise Error(f"attention: blocks is {kind}, but must be a tensor of torch.bool")
    q, k, v = _bridge.autocast(q), _bridge.autocast(k), _bridge.autocast(v)
    options = (mode, float(tau) if is_sol else None, prefix_rows)
    if q.ndim != 4:
        return _attention(q, k, v, *options, blocks)
    masks = [blocks] * len(q) if blocks is None or blocks.ndim != 4 else blocks.unbind()
    if not len(q) == len(k) == len(v) == len(masks):
        raise Error(
            f"attention: the batch sizes of q, k, v and blocks differ: {len(q)}, {len(k)}, {len(v)}, {len(masks)}"
        )
    if not masks:
        return q.new_empty(q.shape)
    results = [_attention(q[i], k[i], v[i], *options, mask) for i, mask in enumerate(masks)]
    return results[0][None] if len(results) == 1 else torch.stack(results)


def _row_list(
    cache: Tensor | None, indices: Tensor | None, lengths: Tensor | None, queries: int
) -> list[Tensor | None]:
    if cache is None or indices is None:
        if cache is not None or indices is not None or lengths is not None:
            raise Error("sparse_attention: extra_cache and extra_indices go together")
        return [None] * 3
    if cache.ndim < 3 or cache.shape[-1] != _ROW_BYTES or cache.element_size() != 1 or not cache[:1].is_contiguous():
        raise Error(
            f"sparse_attention: the cache is {cache.dtype} {list(cache.shape)}, but must be bytes "
            f"[pages, rows of a page, {_ROW_BYTES}], with each page contiguous"
        )
    if indices.numel() == 0 or indices.numel() != queries * indices.shape[-1]:
        raise Error(f"sparse_attention: the indices are {list(indices.shape)}, but there are {queries} queries")
    spans = None if lengths is None else torch.nn.functional.pad(lengths.int().reshape(-1, 1), (1, 0))
    return [cache.view(torch.uint8).flatten(1), indices.int().reshape(queries, -1).contiguous(), spans]


@torch.library.custom_op("halfbyte::sparse_attention", mutates_args=())
def _sparse_attention(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    sinks: Tensor,
    lengths: Tensor | None,
    extra_cache: Tensor | None,
    extra_indices: Tensor | None,
    extra_lengths: Tensor | None,
) -> Tensor:
    if q.ndim < 3 or q.shape[-1] != _WIDTH:
        raise Error(f"sparse_attention: q is {list(q.shape)}, but must be [queries, heads, {_WIDTH}]")
    if q.numel() == 0:
        return q.new_empty(q.shape)
    heads = _bridge.rows(q, q.shape[-2] * _WIDTH)
    lists = _row_list(cache, indices, lengths, len(heads))
    lists += _row_list(extra_cache, extra_indices, extra_lengths, len(heads))
    return _bridge.call("sparse_attention", heads, _bridge.floats(sinks), *lists)[0].resize_(q.shape).to(q.dtype)


_sparse_attention.register_fake(lambda q, *others: q.new_empty(q.shape))


def sparse_attention(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    sinks: Tensor,
    *,
    lengths: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
) -> Tensor:
    """DeepSeek-V4's attention over chosen rows of a paged FP8 cache, in q's shape. It has no gradient.

    q: [..., heads, 512], after RoPE. `cache`: bytes [pages, rows of a page, (1,) 584], as vLLM and FlashMLA keep them;
    each row is both key and value. `indices`: [..., most], counted through all pages; a negative one is skipped, and
    so are those past a query's `lengths`. `sinks`: [heads], logits that only add to the softmax's denominator.
    The extra cache is a second list of rows under the same softmax.
    """
    return _sparse_attention(
        _bridge.autocast(q), cache, indices, sinks, lengths, extra_cache, extra_indices, extra_lengths
    )
