"""Parsing of request bodies, with limits that bound the memory of a request and the size of its response.

The body size alone bounds neither: `{}` takes 3 bytes as JSON and 72 as a Python object, and a key that one
row has becomes a column of every row. So each stage estimates its memory from counts before it allocates any,
and a request may use `MAX_MEMORY_RATIO` times the size of its body.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from http import HTTPStatus
from itertools import chain
from types import NoneType
from typing import Any

from fastapi import HTTPException
from pydantic_core import from_json, to_json

from lit_ctr.sources.python_values import is_spark_vector
from lit_ctr.sources.source import MAX_COLUMN_COUNT, READ_BATCH_SIZE, format_value

MAX_BODY_BYTES = 8 * 2**20
MAX_ROWS = 100_000
MAX_EXPLAINED_ROWS = 1_000
"""Explaining a row takes hundreds of predictions."""
MAX_EXTRA_KEYS = 1_000
"""The number of distinct keys that a request may have in addition to the model's columns."""
MAX_KEY_LENGTH = 256
"""In characters. A nested key includes its parents, as in `user.address.city`."""
MAX_NESTING_DEPTH = 8
"""The number of arrays and objects that may enclose a value within a row."""
MAX_MEMORY_RATIO = 20
MIN_CHARGED_BYTES = 2**20
"""A smaller body has the memory budget of a body of this size."""
MAX_ECHO_RATIO, MIN_ECHO_BYTES = 10, 2**18
"""The limit on the keys and nulls in a ranking: this ratio to the body size, but at least this many bytes."""

# Peak bytes of memory over parsing, encoding and responding, as measured by `benchmarks/request_memory.py`.
_BYTE_COST = 4
_VALUE_COST = 64
_ARRAY_COST = 140
_OBJECT_COST = 200
_ROW_COST = 100
_ENCODED_ROW_COST = 600
"""Scoring encodes `READ_BATCH_SIZE` rows at a time, and an update encodes all of its rows at once."""
_LIST_ITEM_COST = 80
"""The cost of an item of a list or vector, in addition to that of any JSON value."""
_STRING_CONVERSION_COST = 40
_FLATTENED_VALUE_COST = 100
_RESPONSE_BYTE_COST = 2
_RESPONSE_BYTES_PER_OUTPUT = 40

_CONTAINER_TYPES = frozenset((dict, list))
_SPARSE_VECTOR_TEXT = re.compile(rb"\((?:\s|\\[nrt])*(\d{1,5})(?:\s|\\[nrt])*,(?:\s|\\[nrt])*\[")
"""Matches the start of a sparse vector in a JSON string, such as `(3,[1],[0.5])`, and captures its size."""


class RequestBudget:
    """Parses one request body, and tracks its estimated memory. Every method raises `HTTPException`.

    Args:
        body: The JSON text.
        model_column_count: The number of columns that the model reads.
        list_separators: The separators of the model's lists, for lists that are written as text.
        is_update: Whether the rows modify the model, instead of being scored.
    """

    def __init__(
        self,
        body: bytes,
        model_column_count: int,
        list_separators: Collection[str] = (),
        is_update: bool = False,
    ) -> None:
        self._body, self._list_separators = body, list_separators
        self._max_encoded_rows = MAX_ROWS if is_update else READ_BATCH_SIZE
        self._max_key_count = MAX_EXTRA_KEYS + model_column_count
        self._remaining_bytes = MAX_MEMORY_RATIO * max(len(body), MIN_CHARGED_BYTES)
        self._keys: set[str] = set()

    def parse_body(self) -> dict[str, Any]:
        """Return the body's top-level object."""
        body = self._body
        # Delimiters inside strings are counted too, which can only overestimate.
        self._charge(
            _BYTE_COST * len(body)
            + _VALUE_COST * body.count(b",")
            + _ARRAY_COST * body.count(b"[")
            + _OBJECT_COST * body.count(b"{"),
            "values, arrays and objects",
        )
        try:
            document = from_json(body)
        except ValueError as error:
            raise _make_shape_error(f"Invalid JSON: {error}.") from None
        if type(document) is not dict:
            raise _make_shape_error(f"The body must be a JSON object, not {type(document).__name__}.")
        if self._list_separators:
            self._check_text_lists(to_json(document))
        for value in (document, document.get("weights")):  # Validation reports each unknown key separately.
            if type(value) is dict:
                self._check_key_count(len(value))
        return document

    def check_table(self, name: str, table: Any) -> int:
        """Validate the shape of `table`, which is the body's field `name`, and return its row count."""
        if type(table) is list and {dict}.issuperset(map(type, table)):
            row_count = self._check_row_count(name, len(table))
            has_objects = self._check_objects(name, table)
        elif type(table) is dict and {list}.issuperset(map(type, table.values())):
            row_count = self._check_row_count(name, max(map(len, table.values()), default=0))
            self._add_keys(name, table)
            has_objects = self._check_columns(name, table, "", 1)
        else:  # In particular a string is rejected, because `open_source` would open it as a file path.
            raise _make_shape_error(f"`{name}` must be an array of objects, or an object of arrays.")
        if has_objects:  # Flattening copies every row.
            value_count = sum(map(len, table if type(table) is list else table.values()))
            self._charge(2 * _OBJECT_COST * row_count + _FLATTENED_VALUE_COST * value_count, "nested objects")
        return row_count

    def check_ranking(self, row_count: int, top_k: int | None, output_count: int) -> None:
        """Check the size of a ranking of the tables so far, which has every key in each returned row."""
        returned_count = row_count if top_k is None else min(row_count, top_k)
        echo_bytes = returned_count * sum(len(to_json(key)) + len(":null,") for key in self._keys)
        if echo_bytes > max(MAX_ECHO_RATIO * len(self._body), MIN_ECHO_BYTES):
            raise _make_size_error(
                f"The response would repeat {len(self._keys):,} keys in each of {returned_count:,} "
                f"candidates, in {echo_bytes:,} bytes. Give all candidates the same keys, or set `top_k`."
            )
        response_bytes = echo_bytes + returned_count * (output_count + 1) * _RESPONSE_BYTES_PER_OUTPUT
        null_count = max(row_count * len(self._keys) - self._body.count(b","), 0)
        self._charge(_RESPONSE_BYTE_COST * response_bytes + _VALUE_COST * null_count, "candidates and keys")

    def check_explanation(self, row_count: int, columns: Iterable[str]) -> None:
        """Check the cost of explaining `row_count` rows, each of which has a value for each of `columns`."""
        if row_count > MAX_EXPLAINED_ROWS:
            raise _make_size_error(
                f"`rows` has {row_count:,} rows, but at most {MAX_EXPLAINED_ROWS:,} can be explained. "
                "Split the request."
            )
        row_bytes = sum(len(to_json(column)) + _RESPONSE_BYTES_PER_OUTPUT for column in columns)
        self._charge(_RESPONSE_BYTE_COST * row_count * row_bytes, "rows to explain")

    def _check_text_lists(self, canonical_json: bytes) -> None:
        """Charge for the lists in strings. `canonical_json` has no padding and no optional escapes."""
        sizes = (int(match[1]) for match in _SPARSE_VECTOR_TEXT.finditer(canonical_json))
        self._charge(_LIST_ITEM_COST * sum(sizes), "elements of sparse vectors")
        for separator in set(self._list_separators) - {","}:  # Commas are already charged.
            separator_count = canonical_json.count(to_json(separator)[1:-1])
            self._charge(_LIST_ITEM_COST * separator_count, "list items")

    def _check_row_count(self, name: str, row_count: int) -> int:
        if row_count > MAX_ROWS:
            raise _make_size_error(
                f"`{name}` has {row_count:,} rows, but the limit is {MAX_ROWS:,}. Split the request."
            )
        self._charge(
            _ROW_COST * row_count + _ENCODED_ROW_COST * min(row_count, self._max_encoded_rows), "rows"
        )
        return row_count

    def _check_objects(self, name: str, objects: list[dict], prefix: str = "", depth: int = 1) -> bool:
        """Check `objects`, whose keys are under `prefix`. Return whether they contain other objects."""
        keys: set[str] = set()
        for json_object in objects:
            if not json_object.keys() <= keys:
                self._check_key_count(len(json_object))
                keys.update(json_object)
                self._check_key_count(len(keys))
        self._add_keys(name, [prefix + key for key in keys])
        if _CONTAINER_TYPES.isdisjoint(map(type, chain.from_iterable(map(dict.values, objects)))):
            return False
        containers = defaultdict(list)
        for key, value in chain.from_iterable(map(dict.items, objects)):
            if type(value) in _CONTAINER_TYPES:
                containers[key].append(value)
        return self._check_columns(name, containers, prefix, depth)

    def _check_columns(self, name: str, columns: dict[str, list], prefix: str, depth: int) -> bool:
        """Check every one of `columns`. Return whether any contains an object."""
        results = [self._check_values(name, prefix + key, values, depth) for key, values in columns.items()]
        return any(results)

    def _check_values(self, name: str, key: str, values: list, depth: int) -> bool:
        """Check the `values` of `key`, which are at `depth`. Return whether any is an object."""
        if _CONTAINER_TYPES.isdisjoint(map(type, values)):
            return False
        if _exceeds_depth(values, MAX_NESTING_DEPTH + 1 - depth):
            raise _make_shape_error(
                f"`{name}`, column {format_value(key)} is nested more than {MAX_NESTING_DEPTH} levels deep. "
                "Flatten it."
            )
        arrays = [value for value in values if type(value) is list]
        item_types = set(map(type, chain.from_iterable(arrays))) - {NoneType}
        item_cost = _LIST_ITEM_COST + _STRING_CONVERSION_COST * (len(item_types) > 1)
        self._charge(item_cost * sum(map(len, arrays)), "list items")
        objects = [value for value in values if type(value) is dict]
        sizes = (value.get("size") for value in objects if "size" in value and is_spark_vector(value))
        element_count = sum(
            size for size in sizes if isinstance(size, int | float) and 0 < size <= MAX_COLUMN_COUNT
        )
        self._charge(_VALUE_COST * element_count, "elements of sparse vectors")
        self._charge((_FLATTENED_VALUE_COST + 4 * len(key)) * sum(map(len, objects)), "nested objects")
        self._check_objects(name, objects, f"{key}.", depth + 1)
        return bool(objects)

    def _add_keys(self, name: str, keys: Collection[str]) -> None:
        self._check_key_count(len(keys))
        if len(longest_key := max(keys, key=len, default="")) > MAX_KEY_LENGTH:
            raise _make_shape_error(
                f"`{name}` has the key {format_value(longest_key)} of {len(longest_key):,} characters, but "
                f"the limit is {MAX_KEY_LENGTH}. Shorten it."
            )
        self._keys.update(keys)
        self._check_key_count(len(self._keys))

    def _check_key_count(self, key_count: int) -> None:
        if key_count > self._max_key_count:
            raise _make_shape_error(
                f"The request has more than {self._max_key_count:,} distinct keys. Give all rows the same "
                "keys, and omit those that the model does not read."
            )

    def _charge(self, byte_count: float, subject: str) -> None:
        self._remaining_bytes -= int(byte_count)
        if self._remaining_bytes < 0:
            raise _make_size_error(
                f"The request has too many {subject} for a body of {len(self._body):,} bytes: it would take "
                f"more than {MAX_MEMORY_RATIO} times that size in memory. Split the request."
            )


def _exceeds_depth(values: Iterable[Any], max_depth: int) -> bool:
    """Return whether any of `values` has more than `max_depth` levels of arrays and objects."""
    containers = [value for value in values if type(value) in _CONTAINER_TYPES]
    for _ in range(max_depth):
        children = [value.values() if type(value) is dict else value for value in containers]
        if _CONTAINER_TYPES.isdisjoint(map(type, chain.from_iterable(children))):
            return False
        containers = [value for value in chain.from_iterable(children) if type(value) in _CONTAINER_TYPES]
    return bool(containers)


def _make_shape_error(detail: str) -> HTTPException:
    return HTTPException(HTTPStatus.UNPROCESSABLE_CONTENT, detail)


def _make_size_error(detail: str) -> HTTPException:
    return HTTPException(HTTPStatus.CONTENT_TOO_LARGE, detail)
