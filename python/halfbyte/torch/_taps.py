"""The hooks by which a family reads stages off its modules."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def host_rows(value: Tensor) -> Tensor:
    """A copy, as the model may go on to change `value` in place. Batch and sequence become one axis of rows."""
    kept = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return kept.flatten(0, -2) if kept.ndim > 2 else kept


class Taps:
    """Inputs are read before any other hook and outputs after all, so what those hooks do counts as the module's."""

    def __init__(self, hooks: ExitStack, wants: Callable[[str], bool], record: Callable[[str, Tensor], None]) -> None:
        self.offered: list[str] = []
        self._hooks, self._wants, self._record = hooks, wants, record

    def argument(
        self, stage: str, module: Module, name: str | None = None, view: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        """The argument `name` of the module's `forward`, or its first."""
        if not self._offer(stage):
            return
        position = list(inspect.signature(type(module).forward).parameters).index(name) - 1 if name else 0

        def hook(_: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            value = args[position] if position < len(args) else kwargs[name or next(iter(kwargs))]
            self._record(stage, view(host_rows(value)))

        self._hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    def output(self, stage: str, *modules: Module, view: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        """The outputs of `modules` side by side, in whatever order they run."""
        if not self._offer(stage):
            return
        parts: dict[Module, Tensor] = {}

        def hook(module: Module, _: object, output: Any) -> None:
            parts[module] = host_rows(output[0] if isinstance(output, tuple) else output)
            if len(parts) == len(modules):
                self._record(stage, view(torch.cat([parts.pop(each) for each in modules], -1)))

        for module in modules:
            self._hooks.enter_context(module.register_forward_hook(hook))

    def results(self, stages: Sequence[str], module: Module, function: str, view: Callable[[Tensor], Tensor]) -> None:
        """What a plain `function` of the module's source file returns, while the module runs.

        No hook sees such a call, so the function is wrapped for as long as the module's `forward` lasts.
        """
        names = inspect.unwrap(type(module).forward).__globals__
        wanted = [stage for stage in stages if function in names and self._offer(stage)]
        if not wanted:
            return
        restore = self._hooks.enter_context(ExitStack())

        def wrap(*_: object) -> None:
            original = names[function]

            def recorded(*args: object, **kwargs: object) -> Any:
                values = original(*args, **kwargs)
                for stage, value in zip(stages, values, strict=True):
                    if stage in wanted:
                        self._record(stage, host_rows(view(value)))
                return values

            restore.callback(names.__setitem__, function, original)
            names[function] = recorded

        self._hooks.enter_context(module.register_forward_pre_hook(wrap))
        self._hooks.enter_context(module.register_forward_hook(lambda *_: restore.close(), always_call=True))

    def _offer(self, stage: str) -> bool:
        self.offered.append(stage)
        return self._wants(stage)
