"""Reads the pickle in a `torch.save` file as data.

Nothing that a pickle names is imported or called. Each name on the allow-list stands for a record or a function of this
module, and any other name is refused. The stand-ins are tuples, so a pickle cannot alter them for the next file either.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from halfbyte import Error
from halfbyte._traces.members import FILE_TYPES


class Dtype(NamedTuple):
    name: str


class Storage(NamedTuple):
    dtype: str
    key: str


class View(NamedTuple):
    key: str
    dtype: str
    first_element: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Function(NamedTuple):
    function: Callable[..., object]

    def __call__(self, *arguments: object) -> object:
        return self.function(*arguments)


class _Dict(dict[object, object]):
    def __setstate__(self, state: object) -> None:
        """A state dict carries its modules' versions as attributes."""


def _view(storage: object, first: int, shape: Iterable[int], strides: Iterable[int], dtype: object, flags: Any) -> View:
    if not isinstance(storage, Storage) or not isinstance(dtype, Dtype | None):
        raise ValueError("a tensor has no storage, or no type")
    if flags and any(flags.values()):
        raise Error("it holds a lazily negated or conjugated view; save `tensor.resolve_neg().resolve_conj()`")
    return View(storage.key, dtype.name if dtype else storage.dtype, first, tuple(shape), tuple(strides))


def _tensor_v2(storage: Any, first: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None) -> View:
    return _view(storage, first, shape, strides, None, flags)


def _tensor_v3(
    storage: Any, first: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any, flags: Any = None
) -> View:
    return _view(storage, first, shape, strides, dtype, flags)


def _with_attributes(rebuild: object, _type: object, arguments: Iterable[object], _attributes: object) -> object:
    if not isinstance(rebuild, _Function):
        raise ValueError("a tensor has no rebuilding function")
    return rebuild(*arguments)


_FIRST = _Function(lambda first, *_: first)
_SKIPPED = _Function(lambda *_: None)
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
# A tensor of these types is refused for its type, which says more than refusing the name would.
_UNREADABLE = ("uint16", "uint32", "uint64", "float8_e4m3fnuz", "float8_e5m2fnuz", "complex64", "complex128")
_ALLOWED: dict[str, object] = {
    "torch._utils._rebuild_tensor_v2": _Function(_tensor_v2),
    "torch._utils._rebuild_tensor_v3": _Function(_tensor_v3),
    "torch._utils._rebuild_parameter": _FIRST,
    "torch._utils._rebuild_parameter_with_state": _FIRST,
    "torch._tensor._rebuild_from_type_v2": _Function(_with_attributes),
    "torch.storage.UntypedStorage": Dtype("uint8"),
    "torch.Size": _FIRST,
    "torch.Tensor": _SKIPPED,
    "torch.device": _SKIPPED,
    "collections.OrderedDict": _Function(_Dict),
    "_codecs.encode": _SKIPPED,
    **{f"torch.{kind}Storage": Dtype(name) for kind, name in _STORAGES.items()},
    **{f"torch.{name}": Dtype(name) for name in (*FILE_TYPES, *_UNREADABLE)},
    **{f"{module}.{name}": _SKIPPED for module in ("__builtin__", "builtins") for name in ("set", "slice", "bytes")},
}


# The C unpickler sizes its memo by an index in the file, so one damaged byte can take gigabytes.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> object:
        full_name = f"{module}.{name}"
        if full_name not in _ALLOWED:
            raise Error(
                f"its pickle names {full_name!a}, which is not on the allow-list and was not run; "
                "save only tensors, numbers and strings, in dicts, lists and tuples"
            )
        return _ALLOWED[full_name]

    def persistent_load(self, identity: Any) -> Storage:
        kind, dtype, key, _device, _count = identity
        if kind != "storage" or not isinstance(dtype, Dtype) or not isinstance(key, str):
            raise ValueError("a persistent id is no storage")
        return Storage(dtype.name, key)


def load(data: bytes) -> object:
    """Dicts, lists and tuples of numbers, strings and `View`s. An error's message goes on from the file's name."""
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except Error:
        raise
    except Exception as error:  # pickle promises no particular type for damaged input
        raise Error(f"its pickle is damaged ({type(error).__name__}: {str(error)[:200]!a})") from None
