"""A vLLM linear layer on halfbyte's kernels.

vLLM's own loaders merge and slice the codes and block scales. A layer's parameters start empty, and what arrives for
them says whether it is quantised, so no list of names has to be matched with vLLM's.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from halfbyte import _core
from halfbyte._core import Error
from halfbyte.torch import _bridge, _operators
from halfbyte.torch._linear import own

ShardId = str | int | tuple[int, ...] | None

# vLLM hands tensors to the parameters of the same names. These hold a row for each output.
_MATRICES = {"nvfp4": ("weight", "weight_packed", "weight_scale"), "mxfp4": ("weight", "weight_scale")}
# Of these, each projection of a merged layer has its own.
_ROTATION = ("pairs", "theta", "channel_scales")
_SCALARS = ("weight_scale_2", "weight_global_scale", "input_scale", "input_global_scale")
_OTHERS = {"nvfp4": (*_SCALARS, "pre_quant_scale"), "mxfp4": _ROTATION}


class PackedLinearMethod(LinearMethodBase):
    def __init__(self, format: str, recipe: str | None, prefix: str) -> None:
        self._format, self._recipe, self._prefix = format, recipe, prefix
        self._dense = UnquantizedLinearMethod()
        self._layout: str | None = None

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._sizes, self._dtype = list(output_partition_sizes), params_dtype
        self._inputs, self._ranks = input_size_per_partition, input_size // input_size_per_partition
        # For each projection, the tensors that have arrived; None for those that lie in the layer's parameters.
        self._arrived: list[dict[str, Tensor | None]] = [{} for _ in self._sizes]
        for name in (*_MATRICES[self._format], *_OTHERS[self._format]):
            parameter = torch.nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
            if name in _MATRICES[self._format]:
                parameter.output_dim, parameter.input_dim = 0, 1
                parameter.weight_loader = partial(self._load_rows, name, attributes["weight_loader"])
            else:
                parameter.data = parameter.to(torch.int16 if name == "pairs" else torch.float32)
                parameter.weight_loader = partial(self._load_own, name, getattr(layer, "tp_rank", 0))
            layer.register_parameter(name, parameter)

    def _projections(self, shard: ShardId) -> list[dict[str, Tensor | None]]:
        if shard is None:
            return self._arrived
        indices = shard if isinstance(shard, tuple) else ["qkv".index(shard) if isinstance(shard, str) else shard]
        return [self._arrived[index] for index in indices]

    def _load_rows(
        self, name: str, loader: Callable[..., None], parameter: Tensor, stored: Tensor, shard_id: ShardId = None
    ) -> None:
        is_dense = name == "weight" and stored.is_floating_point() and stored.element_size() > 1
        if not is_dense and (stored.element_size() > 1 or (name != "weight_scale" and stored.is_floating_point())):
            raise Error(f"{self._prefix}.{name} is {stored.dtype}, so the layer is neither {self._format} nor dense")
        per_element = 1 if is_dense else 2 if name != "weight_scale" else 16 if self._format == "nvfp4" else 32
        shape, dtype = (sum(self._sizes), self._inputs // per_element), self._dtype if is_dense else torch.uint8
        if stored.ndim != 2 or stored.shape[1] != shape[1] * self._ranks or self._inputs % per_element:
            raise Error(
                f"{self._prefix}.{name} is {list(stored.shape)}, but {self._ranks} rank(s) of {self._inputs} inputs "
                f"need one column for every {per_element}"
            )
        if parameter.numel() == 0:
            parameter.data = parameter.new_empty(shape, dtype=dtype)
        if parameter.dtype != dtype:
            raise Error(f"{self._prefix} merges quantised and dense projections, which vLLM's layer cannot hold")
        loader(parameter, stored if is_dense else stored.view(torch.uint8), *([] if shard_id is None else [shard_id]))
        for projection in self._projections(shard_id):
            projection[name] = None

    def _load_own(self, name: str, rank: int, parameter: Tensor, stored: Tensor, shard_id: ShardId = None) -> None:
        projections = self._projections(shard_id)
        if name not in _SCALARS and self._ranks > 1:
            stored = stored.chunk(self._ranks, dim=-1)[rank]
        stored = stored.to("cpu", torch.float32 if stored.is_floating_point() else None, copy=True).contiguous()
        # Projections that the file already holds merged have one scale each, or one together.
        has_one_each = name in _SCALARS and stored.numel() == len(projections)
        for index, projection in enumerate(projections):
            projection[name] = stored.flatten()[index] if has_one_each else stored

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if not self._arrived:
            return
        device = layer.weight.device
        matrices = {name: getattr(layer, name).data for name in _MATRICES[self._format]}
        is_dense = matrices["weight"].is_floating_point()
        if is_dense:
            for projection in self._arrived:
                self._require(projection, "weight")
                if len(projection) > 1:
                    raise Error(f"{self._prefix}.weight is dense, but has {', '.join(sorted(projection))}")
        else:
            host = {name: matrix.cpu() for name, matrix in matrices.items()}
            spans = pairwise(accumulate(self._sizes, initial=0))
            parts = [self._loaded(host, slice(*span), part) for span, part in zip(spans, self._arrived, strict=True)]
            asked = _core.LoadOptions(device="cpu", recipe=self._recipe, threads=torch.get_num_threads())
            packed = _core.pack_projections(self._format, parts, asked)
            layer.weight = torch.nn.Parameter(own(packed, device), requires_grad=False)
            self._layout = _operators.layout_of(layer.weight)
        for name in {*_MATRICES[self._format], *_OTHERS[self._format]} - {"weight"}:
            delattr(layer, name)
        self._arrived = []
        if is_dense:
            self._dense.process_weights_after_loading(layer)

    def _require(self, projection: dict[str, Tensor | None], *spellings: str) -> str:
        """The one of `spellings` that has arrived."""
        for name in spellings:
            if name in projection:
                return name
        raise Error(f"the checkpoint has no {' or '.join(spellings)} for a projection of {self._prefix}")

    def _loaded(self, matrices: dict[str, Tensor], rows: slice, projection: dict[str, Any]) -> _core.LoadedProjection:
        codes = matrices[self._require(projection, *_MATRICES[self._format][:-1])][rows]
        block_scales = matrices[self._require(projection, "weight_scale")][rows]
        global_scale = 1.0
        if self._format == "nvfp4":
            name = self._require(projection, "weight_scale_2", "weight_global_scale")
            if projection[name].numel() != 1:
                raise Error(f"{self._prefix}.{name} is {list(projection[name].shape)}, not one for each projection")
            global_scale = float(projection[name].reciprocal() if name == "weight_global_scale" else projection[name])
        if any(name in projection for name in _ROTATION):
            for name in _ROTATION:
                self._require(projection, name)
            projection["channel_scales"] = projection["channel_scales"].flatten()
        others = [_bridge.share(projection.get(name)) for name in ("pre_quant_scale", *_ROTATION)]
        return _core.LoadedProjection(
            self._prefix, _bridge.share(codes), _bridge.share(block_scales), global_scale, *others
        )

    def apply(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._layout is None:
            return self._dense.apply(layer, x, bias)
        return _operators.apply_linear(x, layer.weight, self._layout, bias)
