"""The types of a kernel's arguments and structs, and how each is passed as a 64-bit word."""

import inspect
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Self, get_args

import numpy as np

from handrail.runners.fused.language.values import DTYPES, F32, I8, I32, I64, Pointer, Value
from handrail.runners.fused.memory import address

# The types that a kernel's arguments and a struct's fields may have, besides structs. Each takes one 64-bit word.
Int = Annotated[Value, I64]
Float = Annotated[Value, F32]
BytePtr = Annotated[Pointer, I8]
I32Ptr = Annotated[Pointer, I32]
I64Ptr = Annotated[Pointer, I64]
F32Ptr = Annotated[Pointer, F32]


class Record:
    """The Python side of a `Struct`, or of an array of them: the 64-bit words that a kernel reads."""

    __slots__ = ("referents", "struct", "words")

    def __init__(self, struct: "type[Struct]", words: "array[int]", referents: object) -> None:
        self.struct, self.words = struct, words
        self.referents = referents  # the objects that the words point to, kept alive with them

    def __setitem__(self, index: int, record: "Record") -> None:
        """Overwrite one struct of an array. The caller must keep what it points to alive."""
        size = len(record.words)
        self.words[index * size : (index + 1) * size] = record.words


def integers(values: Iterable[int]) -> "array[int]":
    """Return an argument for an `I64Ptr`. It is much quicker to make and to pass than a short NumPy array."""
    return array("q", values)


class Struct:
    """A structure that Python passes to kernels. A subclass lists its fields as annotations.

    Python builds one with `record`. In a kernel, reading a field emits a load, and setting one a store.
    """

    fields: ClassVar[dict[str, Any]] = {}
    _converters: ClassVar[dict[str, Callable[[Any], int | None]]] = {}

    def __init__(self, address: Value) -> None:
        self.address = address

    def __init_subclass__(cls) -> None:
        def field(index: int, kind: Any) -> property:
            def store(self: Struct, value: "Value | Pointer | Struct") -> None:
                self.address.pointer(I64)[index] = Value(self.address.builder, _kernel_word(kind, value))

            return property(lambda self: from_word(kind, self.address.pointer(I64)[index]), store)

        cls.fields = inspect.get_annotations(cls)
        cls._converters = {name: python_word(kind) for name, kind in cls.fields.items()}
        for index, (name, kind) in enumerate(cls.fields.items()):
            setattr(cls, name, field(index, kind))

    def __getitem__(self, index: Value) -> Self:
        return type(self)((self.address.pointer(I64) + index * len(self.fields)).address)

    def is_set(self) -> Value:
        """Return whether the address is not null, that is, whether Python passed a record and not None."""
        return self.address > 0

    @classmethod
    def record(cls, **values: object) -> Record:
        return Record(cls, integers(to_words(cls._converters, values)), values)

    @classmethod
    def array(cls, records: Sequence[Record]) -> Record:
        return Record(cls, array("q", b"".join([record.words for record in records])), records)

    @classmethod
    def blank(cls, count: int) -> Record:
        """Return an array of `count` structs whose fields are all 0 or null."""
        return Record(cls, integers([0]) * (count * len(cls.fields)), None)


def from_word(kind: Any, word: Value) -> Any:
    if isinstance(kind, type):
        return kind(word)
    holder, element = get_args(kind)
    if holder is Pointer:
        return Pointer(word, element)
    return word.to(I32).bitcast(F32) if element == F32 else word


def to_words(converters: Mapping[str, Callable[[Any], Any]], values: Mapping[str, object]) -> list[Any]:
    """Convert named values to 64-bit words in the order of `converters`. Raise `TypeError` for a wrong name or type.

    This is the only check that a kernel's arguments get. A converter returns None for a value of the wrong type.
    """
    if values.keys() != converters.keys():
        raise TypeError(f"expected {', '.join(converters)}, and got {', '.join(values)}")
    words = []
    for name, convert in converters.items():
        if (word := convert(values[name])) is None:
            raise TypeError(f"{name} is not of the type that the kernel takes")
        words.append(word)
    return words


def python_word(kind: Any) -> Callable[[Any], int | None]:
    """Return the converter of Python's values for an argument of this type."""
    if kind is Int:
        return lambda value: value if isinstance(value, int) else None
    if kind is Float:
        return lambda value: int(np.float32(value).view(np.uint32)) if isinstance(value, int | float) else None

    def of_record(value: object) -> int | None:
        if isinstance(value, Record) and issubclass(value.struct, kind):
            return value.words.buffer_info()[0]
        return 0 if value is None else None

    def of_array(value: object) -> int | None:
        if isinstance(value, array):
            return value.buffer_info()[0] if kind is I64Ptr and value.typecode == "q" else None
        if isinstance(value, np.ndarray) and value.dtype == DTYPES[get_args(kind)[1]]:
            return address(value)
        return 0 if value is None else None

    return of_record if isinstance(kind, type) else of_array


def kernel_words(kernel: Callable[..., None], values: Mapping[str, object]) -> list[Any]:
    return to_words({name: partial(_kernel_word, kind) for name, kind in parameters_of(kernel).items()}, values)


def _kernel_word(kind: Any, value: Value | Pointer | Struct) -> Any:
    if isinstance(value, Struct):
        return value.address.raw if type(value) is kind else None
    if (type(value), value.element) != get_args(kind):
        return None
    if isinstance(value, Pointer):
        return value.address.raw
    return (value.bitcast(I32).to(I64) if kind is Float else value).raw


def parameters_of(kernel: Callable[..., None]) -> dict[str, Any]:
    """Return the name and type of each run-time argument of `kernel`, which are its keyword-only parameters."""
    parameters = inspect.signature(kernel).parameters.values()
    return {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
