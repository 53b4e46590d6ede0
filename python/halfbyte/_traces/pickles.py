"""Reads the pickle in a `torch.save` file as data.

Nothing that a pickle names is imported or called. Each name on the allow-list stands for a record or a function of this
module, and any other name is refused. The stand-ins are tuples, so a pickle cannot alter them for the next file either.
"""

import io
import itertools
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from halfbyte import Error
from halfbyte._traces.members import FILE_TYPES

_MOST_OPERATIONS = 2_000_000
_MOST_ARGUMENTS = 8
_MOST_AXES = 64  # PyTorch's own limit; a lower one follows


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


def _call(function: object, arguments: object) -> object:
    if not isinstance(function, _Function) or not isinstance(arguments, tuple) or len(arguments) > _MOST_ARGUMENTS:
        raise ValueError("it calls what is no function, or with too many arguments")
    return function.function(*arguments)


class _Tuple(tuple[object, ...]):
    """As a key, a plain tuple is hashed through all its levels, which can overflow the stack or take for ever."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


def _view(storage: object, first: int, shape: Any, strides: Any, dtype: object, flags: Any) -> View:
    if not isinstance(storage, Storage) or not isinstance(dtype, Dtype | None):
        raise ValueError("a tensor has no storage, or no type")
    if max(len(shape), len(strides), len(flags or ())) > _MOST_AXES:
        raise ValueError("a tensor has too many axes")
    if not all(type(number) is int for number in (first, *shape, *strides)):
        raise ValueError("a tensor's shape, strides or offset are impossible")
    if flags and any(flags.values()):
        raise Error("it holds a lazily negated or conjugated view; save `tensor.resolve_neg().resolve_conj()`")
    return View(storage.key, dtype.name if dtype else storage.dtype, first, tuple(shape), tuple(strides))


def _tensor_v2(storage: Any, first: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None) -> View:
    return _view(storage, first, shape, strides, None, flags)


def _tensor_v3(
    storage: Any, first: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any, flags: Any = None
) -> View:
    return _view(storage, first, shape, strides, dtype, flags)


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
    "torch._tensor._rebuild_from_type_v2": _Function(
        lambda rebuild, _type, arguments, _state: _call(rebuild, arguments)
    ),
    "torch.storage.UntypedStorage": Dtype("uint8"),
    "torch.Size": _FIRST,
    "torch.Tensor": _SKIPPED,
    "torch.device": _SKIPPED,
    "collections.OrderedDict": _Function(dict),
    "_codecs.encode": _SKIPPED,
    **{f"torch.{kind}Storage": Dtype(name) for kind, name in _STORAGES.items()},
    **{f"torch.{name}": Dtype(name) for name in (*FILE_TYPES, *_UNREADABLE)},
    **{f"{module}.{name}": _SKIPPED for module in ("__builtin__", "builtins") for name in ("set", "slice", "bytes")},
}


def _tuple_from(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_tuple(unpickler: Any) -> None:
        load(unpickler)
        unpickler.stack[-1] = _Tuple(unpickler.stack[-1])

    return load_tuple


def _reduce(unpickler: Any) -> None:
    arguments = unpickler.stack.pop()
    unpickler.stack[-1] = _call(unpickler.stack[-1], arguments)


def _drop_state(unpickler: Any) -> None:
    """Only a state dict has one: its modules' versions."""
    unpickler.stack.pop()
    if not isinstance(unpickler.stack[-1], dict):
        raise ValueError("it sets the attributes of what has none")


def _skip_frozenset(unpickler: Any) -> None:
    unpickler.pop_mark()
    unpickler.append(None)


def _operations() -> dict[int, Callable[[Any], object]]:
    """The unpickler's own, but for those that make objects or hash what they hold. Sets hold no stage."""
    usual = pickle._Unpickler.dispatch
    tuples = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
    own: dict[bytes, Callable[[Any], object]] = {
        **{code: _tuple_from(usual[code[0]]) for code in tuples},
        pickle.REDUCE: _reduce,
        pickle.BUILD: _drop_state,
        pickle.EMPTY_SET: lambda unpickler: unpickler.append(None),
        pickle.ADDITEMS: lambda unpickler: unpickler.pop_mark(),
        pickle.FROZENSET: _skip_frozenset,
    }
    refused = pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.EXT1 + pickle.EXT2 + pickle.EXT4
    return {code: own.get(bytes([code]), load) for code, load in usual.items() if code not in refused}


# The C unpickler sizes its memo by an index in the file, so one damaged byte can take gigabytes.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = _operations()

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
        # This first pass also refuses a length that passes the end, for which the unpickler would allocate.
        if next(itertools.islice(pickletools.genops(data), _MOST_OPERATIONS, None), None):
            raise Error(f"its pickle has more operations than the limit of {_MOST_OPERATIONS:,}")
        return _Unpickler(io.BytesIO(data)).load()
    except Error:
        raise
    except Exception as error:  # pickle promises no particular type for damaged input
        raise Error(f"its pickle is damaged ({type(error).__name__}: {str(error)[:200]!a})") from None
