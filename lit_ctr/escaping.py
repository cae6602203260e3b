"""Escape control characters in text that is written to a terminal or a log.

Column names and values come from input data, and can contain terminal escape sequences. Text is escaped at
the output boundary: by `LitCTRError`, by the functions and the logger in `utils.logging`, by metric
logging and by the CLI.
"""

import locale
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""C0, DEL, C1, the Unicode line separators, and the bidirectional embeddings, overrides and isolates."""


def escape_control_characters(text: str, keep_newlines: bool = True) -> str:
    r"""Return `text` with each control character replaced by its Python escape sequence, such as `\x1b`.

    Args:
        text: The text to escape. Escaping is idempotent.
        keep_newlines: Whether line feeds are kept, as in a multi-line message.
    """
    lines = text.split("\n") if keep_newlines else [text]
    return "\n".join(_CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)


def escape_table(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` for printing, with control characters escaped in its column names and text values.

    Escaping before formatting keeps the columns aligned.
    """
    import polars as pl  # Imported lazily, so that `lit-ctr --help` does not load it.

    columns: dict[str, pl.Series] = {}
    for column in table:
        name = escape_control_characters(column.name, keep_newlines=False)
        while name in columns:  # Another column is literally named as the escape sequence.
            name += " "
        if column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Object) or column.dtype.is_nested():
            values = [
                None if value is None else escape_control_characters(str(value), keep_newlines=False)
                for value in column.to_list()
            ]
            column = pl.Series(values, dtype=pl.String)
        columns[name] = column
    return pl.DataFrame(columns)


def escape_metric_name(name: str) -> str:
    """Return `name` as it is passed to Lightning, which prints it, and whose loggers write it to files.

    Metric names contain label and scenario names. Control characters are escaped, and so are characters that
    the locale's encoding cannot represent.
    """
    encoding = locale.getpreferredencoding()
    escaped_name = escape_control_characters(name, keep_newlines=False)
    return escaped_name.encode(encoding, "backslashreplace").decode(encoding)
