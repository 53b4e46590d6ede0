"""The operands of Blackwell's FP4 GEMM, byte for byte against those that comfy-kitchen hands to cuBLASLt."""

from types import SimpleNamespace

import numpy as np
import pytest

from halfbyte_testing import Ops

torch = pytest.importorskip("torch")
kitchen = pytest.importorskip("comfy_kitchen")
cuda_backend = pytest.importorskip("comfy_kitchen.backends.cuda")
from comfy_kitchen.float_utils import from_blocked  # noqa: E402
from comfy_kitchen.tensor.nvfp4 import TensorCoreNVFP4Layout  # noqa: E402


@pytest.fixture
def handed_over(monkeypatch):
    """Runs comfy-kitchen's CUDA backend up to its native call, which passes these on to the library as they are."""
    calls = []
    native = SimpleNamespace(cublas_gemm_blockwise_fp4=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(cuda_backend, "_C", native, raising=False)
    monkeypatch.setattr(cuda_backend, "_wrap_for_dlpack", lambda tensor: tensor)
    monkeypatch.setattr(cuda_backend, "get_cublas_workspace", lambda: None)

    def run(x, input_scale, w):
        with kitchen.use_backend("eager"):
            x_codes, of_x = TensorCoreNVFP4Layout.quantize(x, input_scale)
            w_codes, of_w = TensorCoreNVFP4Layout.quantize(w)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
            cuda_backend.scaled_mm_nvfp4(
                x_codes, w_codes, of_x.scale, of_w.scale, of_x.block_scale, of_w.block_scale, out_dtype=torch.float32
            )
        arguments = calls.pop()
        return [*arguments[:4], arguments[9]], float(of_w.scale)

    return run


# Without a stored scale comfy-kitchen divides in the rows' own dtype, and halfbyte in float32.
@pytest.mark.parametrize(("dtype", "input_scale"), [("bfloat16", 0.0021), ("bfloat16", 0.0004), ("float32", None)])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 16, 32), (130, 72, 160), (256, 384, 1024), (301, 265, 96)])
def test_operands_are_those_of_comfy_kitchen(device, handed_over, dtype, input_scale, rows, outputs, inputs):
    generator = torch.Generator().manual_seed(rows)
    x = (torch.randn(rows, inputs, generator=generator) * torch.logspace(-3, 0, inputs)).to(getattr(torch, dtype))
    x[rows // 2, :16] = 0
    expected, global_scale = handed_over(x, input_scale, torch.randn(outputs, inputs, generator=generator))

    high_first = expected[0][:outputs]
    scales = from_blocked(expected[1], outputs, inputs // 16).contiguous()
    ops = Ops(device)
    w = ops.pack("nvfp4", high_first << 4 | high_first >> 4, scales, global_scale).to(device)
    actual = ops.block_scaled_operands(x.to(device), input_scale or 0, w)

    names = ["weight codes", "weight scales", "input codes", "input scales", "alpha"]
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        np.testing.assert_array_equal(np.from_dlpack(ours), theirs.numpy(), err_msg=name, strict=True)
