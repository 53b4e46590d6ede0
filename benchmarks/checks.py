"""The comparison that a result must pass before it is timed."""

from typing import Any

import torch


def relative_error(actual: Any, expected: Any) -> float:
    """The L2 distance of two tensors or NumPy arrays, over the size of the second."""
    exact = torch.as_tensor(expected).double()
    return float((torch.as_tensor(actual).to(exact) - exact).norm() / exact.norm())


def require(error: float, bound: float, what: str) -> None:
    if not error <= bound:
        raise SystemExit(f"{what} is wrong: relative error {error:.2e}, over {bound:.0e}")
