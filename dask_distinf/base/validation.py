"""Validation of options: each against its annotation, and combinations against a table of conflicts."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Annotated, Any, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from dask_distinf.errors import ParameterError
from dask_distinf.storage.saved import get_first_error

Probability = Annotated[float, Field(gt=0, lt=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0)]


def validate_option(name: str, value: Any, adapter: TypeAdapter[Any]) -> Any:
    """Return the value of the option `name` as its annotated type."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise ParameterError(f"{name}={value!r:.80} is not valid. {get_first_error(error)}.") from None


def reject_conflicts(conflicts: Mapping[str, object]) -> None:
    """Raise `ParameterError` with the first message in `conflicts` whose condition is true."""
    for message, applies in conflicts.items():
        if applies:
            raise ParameterError(message)


@cache
def get_argument_types(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    """Return a validator for each parameter of `function` but the first, which is the data."""
    hints = get_type_hints(function, include_extras=True)
    return {name: TypeAdapter(hints[name]) for name in list(inspect.signature(function).parameters)[1:]}


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function validate its options against their annotations, as estimators do."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_validated(*args: P.args, **kwargs: P.kwargs) -> R:
        call = signature.bind(*args, **kwargs)
        for name, adapter in get_argument_types(function).items():
            if name in call.arguments:
                call.arguments[name] = validate_option(name, call.arguments[name], adapter)
        return function(*call.args, **call.kwargs)

    return call_validated
