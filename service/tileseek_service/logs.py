"""The service's log on standard error: JSON lines, or plain text on a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime

from tileseek.storage.redaction import redact
from tileseek_service.terminal import escape_control_characters

_LEVELS = {"tileseek": logging.INFO, "tileseek_service": logging.INFO, "uvicorn": logging.WARNING}


class _JsonFormatter(logging.Formatter):
    """Adds the entries of a record's `fields`, passed through `extra`, as top-level keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": redact(super().format(record)),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        text = redact(super().format(record)) + fields
        return "\n".join(map(escape_control_characters, text.split("\n")))


def configure_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _TextFormatter()
        if log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
        else _JsonFormatter()
    )
    for name, level in _LEVELS.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.handlers, logger.propagate = [handler], False
