"""Conversion of pydantic validation errors to one-line messages."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from tileseek.errors import InvalidRequestError


def validate_model[Model: BaseModel](model: type[Model], /, **fields: Any) -> Model:
    try:
        return model(**fields)
    except ValidationError as error:
        raise InvalidRequestError(format_validation_errors(error.errors())) from None


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format the first 10 errors as `field: message`. Input values are omitted, because they may be large."""
    messages = []
    for error in list(errors)[:10]:
        field = ".".join(str(part)[:60] for part in error["loc"] if part != "body")
        message = "there is no such field" if error["type"] == "extra_forbidden" else error["msg"]
        messages.append(f"{field}: " * bool(field) + message.removeprefix("Value error, "))
    return "; ".join(messages)
