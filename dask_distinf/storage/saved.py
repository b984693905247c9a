"""The saved-file format: versioned JSON with explicit keys, whose types are a dataclass's annotations.

Loading builds nothing but the annotated types, so a file can run no code.
"""

import base64
import dataclasses
import math
from collections.abc import Callable, Container
from functools import cache
from typing import Annotated, Any, Literal, Self, get_type_hints

import numpy as np
import pydantic_core
from numpy.typing import NDArray
from pydantic import BaseModel, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema

from dask_distinf.errors import LimitError, StorageError
from dask_distinf.storage.files import MAX_FILE_BYTES, Location, StorageOptions, Url

FORMAT_VERSION = 2
_MAX_EMPTY_SIZE = 2**24  # An empty array takes no space in a file, but a sum along its empty axis does in memory.


def _make_array_schema(read: Callable[[Any], NDArray[Any]], write: Callable[[NDArray[Any]], Any]) -> GetPydanticSchema:
    def validate(value: Any) -> NDArray[Any]:
        try:
            array = read(value)
        except (TypeError, KeyError, OverflowError) as error:
            raise ValueError("not an array of numbers") from error
        if not array.size and math.prod(filter(None, array.shape)) > _MAX_EMPTY_SIZE:
            raise ValueError("an empty array declares a huge shape")
        return array

    schema = core_schema.no_info_plain_validator_function(
        validate,
        json_schema_input_schema=core_schema.any_schema(),
        serialization=core_schema.plain_serializer_function_ser_schema(write),
    )
    return GetPydanticSchema(lambda _type, _handler: schema)


def _make_list_schema(dtype: type, dimensions: range) -> GetPydanticSchema:
    def read(value: Any) -> NDArray[Any]:
        if isinstance(value, dict):
            array: NDArray[Any] = np.array(value["values"], dtype=dtype).reshape(value["shape"])
        else:
            array = np.asarray(value, dtype=dtype)
        if array.ndim not in dimensions:
            raise ValueError(f"an array has {array.ndim} dimensions where {dimensions[-1]} are expected")
        return array

    def write(array: NDArray[Any]) -> Any:
        array = np.asarray(array)
        return array.tolist() if array.size or array.ndim < 2 else {"shape": array.shape, "values": []}

    return _make_array_schema(read, write)


def _decode_base64(value: Any) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(value["base64"]), "<f8").reshape(value["shape"])


def _encode_base64(array: NDArray[Any]) -> Any:
    return {"shape": array.shape, "base64": base64.b64encode(array.astype("<f8").tobytes()).decode()}


# Loaded as vectors, which cannot broadcast to more than a file holds. A class checks the shape of its `Matrix`.
Floats = Annotated[NDArray[Any], _make_list_schema(np.float64, range(2))]
Ints = Annotated[NDArray[Any], _make_list_schema(np.int64, range(2))]
Matrix = Annotated[NDArray[Any], _make_list_schema(np.float64, range(2, 3))]
PackedFloats = Annotated[
    NDArray[Any], _make_array_schema(_decode_base64, _encode_base64)
]  # For arrays too large to read by eye.


def _build_field_types(cls: type) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: TypeAdapter(hints[field.name]) for field in dataclasses.fields(cls)}


# A validator for each field of a dataclass.
get_field_types: Callable[[type], dict[str, TypeAdapter[Any]]] = cache(_build_field_types)


def get_first_error(error: ValidationError) -> str:
    """Return the first message of a validator, without the value that caused it."""
    return error.errors(include_input=False)[0]["msg"].removeprefix("Value error, ")


def saved_keys[T](*keys: str, **keys_by_field: str) -> Callable[[type[T]], type[T]]:
    """Declare the keys under which the fields of a dataclass are saved. Subclasses inherit them.

    A positional key is also its field's name; ``field_name="key"`` lets a field be renamed while its key stays. A class
    whose keys change in a new format version defines the class method ``_migrate_saved(content, version)``, which
    returns the content of a file of an older `version` with the current keys.
    """

    def decorate(cls: Any) -> Any:
        declared = {name: key for base in cls.__mro__[::-1] for name, key in vars(base).get("_saved_keys", {}).items()}
        declared |= {key: key for key in keys} | keys_by_field
        if mismatched := declared.keys() ^ {field.name for field in dataclasses.fields(cls)}:
            raise TypeError(f"The fields and the saved keys of {cls.__name__} differ in {sorted(mismatched)}.")
        cls._saved_keys = declared
        cls.__get_pydantic_core_schema__ = classmethod(_get_nested_schema)
        return cls

    return decorate


def _get_nested_schema(cls: Any, *_: Any) -> core_schema.CoreSchema:
    def validate(content: Any, info: core_schema.ValidationInfo[int]) -> Any:
        return cls(**_decode_fields(cls, content, info.context))

    serialization = core_schema.plain_serializer_function_ser_schema(_encode_fields)
    return core_schema.with_info_plain_validator_function(validate, serialization=serialization)


def _encode_fields(instance: Any) -> dict[str, Any]:
    types = get_field_types(type(instance))
    return {instance._saved_keys[name]: _encode_value(getattr(instance, name), types[name]) for name in types}


def _encode_value(value: Any, adapter: TypeAdapter[Any]) -> Any:
    return value if value is None or type(value) in (bool, int, str) else adapter.dump_python(value, warnings=False)


def _decode_fields(cls: Any, content: Any, version: int, optional: Container[str] = ()) -> dict[str, Any]:
    """Return the validated value of each field of `cls`. Only the fields in `optional` may be absent."""
    if not isinstance(content, dict):
        raise ValueError(f"a {cls.__name__} is not a JSON object")
    if version < FORMAT_VERSION and hasattr(cls, "_migrate_saved"):
        content = cls._migrate_saved(content, version)
    if unknown := content.keys() - cls._saved_keys.values():
        raise ValueError(f"a {cls.__name__} has the unknown key {min(unknown)!r}")
    values = {}
    for name, key in cls._saved_keys.items():
        if key in content:
            values[name] = get_field_types(cls)[name].validate_python(content[key], context=version)
        elif name not in optional:
            raise ValueError(f"the key {key!r} of a {cls.__name__} is missing")
    return values


class Saveable:
    """Gives `save` to a dataclass that declares its `saved_keys`. `load` finds the class among the public names."""

    def save(self, url: Url, storage_options: StorageOptions = None) -> None:
        """Write this object as versioned JSON, which `dask_distinf.load` opens.

        Parameters
        ----------
        url : str or path
            Any fsspec URL.
        storage_options : dict, optional
            Passed to the file system.
        """
        Location.from_url(url, storage_options).write(self.to_json())

    def to_json(self) -> bytes:
        """Return the bytes that `save` writes."""
        saved = {"format": "dask-distinf", "version": FORMAT_VERSION, **self._to_saved()}
        data = pydantic_core.to_json(saved, inf_nan_mode="strings", fallback=_to_python)
        if len(data) > MAX_FILE_BYTES:
            raise LimitError(
                f"This result takes {len(data):,} bytes, and a saved file may have {MAX_FILE_BYTES:,}. "
                "Use fewer groups or columns."
            )
        return data

    def _to_saved(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "content": _encode_fields(self)}

    @classmethod
    def _from_saved(cls, content: dict[str, Any], version: int) -> Self:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        with_default = {field.name for field in fields if field.default is not dataclasses.MISSING}
        loaded = cls.__new__(cls)
        for name, value in _decode_fields(cls, content, version, optional=with_default).items():
            object.__setattr__(loaded, name, value)
        loaded._validate_loaded()
        return loaded

    def _validate_loaded(self) -> None:
        """Raise if the loaded fields are inconsistent."""


def _to_python(value: Any) -> Any:
    return value.tolist()  # NumPy scalars, and arrays or Series given as options.


class _Envelope(BaseModel):
    format: Literal["dask-distinf"]
    version: int
    kind: str
    content: dict[str, Any]


def from_json(data: bytes, origin: object, find_class: Callable[[str], object]) -> Any:
    """Rebuild a saved object. `find_class` returns the class of a kind, and `origin` names the file in errors."""
    try:
        saved = _Envelope.model_validate_json(data)
    except ValidationError as error:
        raise StorageError(f"{origin} is not a whole file saved by dask-distinf: {get_first_error(error)}") from None
    cls = find_class(saved.kind)
    if not 1 <= saved.version <= FORMAT_VERSION or not (isinstance(cls, type) and issubclass(cls, Saveable)):
        raise StorageError(
            f"{origin} holds a {saved.kind[:50]!r} in format version {saved.version}, which this release of "
            "dask-distinf does not know. Upgrade dask-distinf."
        )
    try:
        return cls._from_saved(saved.content, saved.version)
    except Exception as error:  # Inconsistent fields can fail in any way.
        problem = get_first_error(error) if isinstance(error, ValidationError) else f"{error!s:.200}"
        raise StorageError(f"{origin} is damaged: {problem}") from None
