"""The mapping from exceptions to HTTP responses: always JSON, with a `detail` that names the cause."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tileseek import errors
from tileseek.storage.redaction import redact
from tileseek.validation import format_validation_errors
from tileseek_service.api.schemas import Problem

_log = logging.getLogger(__name__)

_STATUS_BY_ERROR: dict[type[Exception], int] = {
    errors.TooLargeError: 413,
    errors.InvalidRequestError: 422,
    errors.ImageError: 422,
    errors.NotFoundError: 404,
    errors.UnavailableError: 503,
}
_PARSE_ERROR_DETAILS = {
    RecursionError: "The JSON is nested too deeply.",
    UnicodeDecodeError: "The body is not UTF-8.",
}
_STATUS_DESCRIPTIONS = {
    400: "The body cannot be parsed.",
    401: "The API key is missing or invalid.",
    403: "The service has no key, and the request came from another web site or to an unknown host name.",
    404: "The tile does not exist, or its source is unreadable or has changed since indexing.",
    408: "The headers or the body arrived too slowly.",
    413: "The body or the image exceeds a size limit.",
    422: "A field is invalid.",
    503: "The service is overloaded or not ready. Try again after `Retry-After` seconds.",
}


def get_openapi_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _STATUS_DESCRIPTIONS[status]} for status in statuses}


def create_error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    retry_headers = {"Retry-After": "1"} if status == 503 else {}
    # `json.dumps` escapes to ASCII: `detail` may quote a lone surrogate, which UTF-8 cannot encode.
    return Response(
        json.dumps({"detail": detail}), status, {**retry_headers, **(headers or {})}, "application/json"
    )


def install_error_handlers(app: FastAPI) -> None:
    for error_type in (errors.TileseekError, RequestValidationError, HTTPException, MemoryError, Exception):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return create_error_response(422, _format_validation_error(error))
    if isinstance(error, HTTPException):
        causes = (
            text
            for error_type, text in _PARSE_ERROR_DETAILS.items()
            if isinstance(error.__cause__, error_type)
        )
        detail = next(causes, f"{error.detail}: {error.__cause__}" if error.__cause__ else error.detail)
        return create_error_response(error.status_code, detail, error.headers)
    if isinstance(error, MemoryError):
        _log.error("Out of memory")
        return create_error_response(503, "The service is out of memory. Try again, or send a smaller image.")
    for error_type, status in _STATUS_BY_ERROR.items():
        if isinstance(error, error_type):
            return create_error_response(status, redact(str(error)))
    if isinstance(error, errors.TileseekError):  # Its message may contain paths on the server.
        _log.error("%s", error)
        return create_error_response(503, "The index is unavailable; the server's log has the details.")
    return create_error_response(500, "Internal error; the server's log has the details.")


def _format_validation_error(error: RequestValidationError) -> str:
    if isinstance(error.__cause__, json.JSONDecodeError):
        return f"The body is not JSON: {error.__cause__}"
    if isinstance(error.body, bytes):
        return "Send the body as JSON, with `Content-Type: application/json`."
    return format_validation_errors(error.errors())
