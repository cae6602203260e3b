"""Informational messages, warnings and the package's logger. All of them escape control characters."""

import logging
import sys
import warnings

from lit_ctr.escaping import escape_control_characters


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), ()
    return True


logger = logging.getLogger("lit_ctr")
logger.addFilter(_escape_record)


def log_info(message: str) -> None:
    """Log `message` at INFO level if the application has configured logging, or else print it to stderr."""
    if logger.hasHandlers():
        logger.info("%s", message)
    else:
        print(escape_control_characters(message), file=sys.stderr)


def emit_warning(message: str, category: type[Warning] = UserWarning, stacklevel: int = 1) -> None:
    """Call `warnings.warn` with control characters escaped. `stacklevel` is relative to the caller."""
    warnings.warn(escape_control_characters(message), category, stacklevel=stacklevel + 1)
