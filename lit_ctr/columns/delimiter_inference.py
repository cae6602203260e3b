"""Inference of the list separator, decimal separator and thousands separator of a text column."""

import numpy as np
import polars as pl

from lit_ctr.columns.padding import PADDING_ALIASES, are_padded_ids
from lit_ctr.columns.parsing import (
    BRACKETED_LIST,
    GROUPED_BY_COMMAS,
    GROUPED_BY_POINTS,
    GROUPED_BY_SPACES,
    NUMBER_AFFIX,
    SPACE_SEPARATOR,
    InvalidValueError,
    NumberFormat,
    flatten_lists,
    parse_lists,
    parse_numbers,
)

_LIST_SEPARATORS = ("\x02", "|", "^", ";", ",", "\t", " ")
_DECIMAL_COMMA_NUMBER = r"^-?\d+(?:,\d+)?(?:[eE][+-]\d+)?$"
_FORMATTED_NUMBER = rf"^-?[\s\p{{Sc}}]*-?\d(?:[\d.,]|{SPACE_SEPARATOR}\d)*[\s\p{{Sc}}%]*$"
_SAMPLE_SIZE = 20_000
_MIN_WORD_COMBINATIONS = 12
_PADDING_TOKENS = [text for aliases in PADDING_ALIASES.values() for text in aliases]
_MIXED_SEPARATORS_MESSAGE = (
    "has a decimal point, but other values have a decimal comma. Use one decimal separator in the column"
)


def infer_decimal_separator(
    values: pl.Series, comma_may_be_decimal: bool, dataset_has_decimal_commas: bool
) -> str | None:
    """Infer the decimal separator of numbers with a currency symbol, a percent sign or digit grouping.

    Args:
        values: The distinct values of a column, as text.
        comma_may_be_decimal: Whether the file format allows a decimal comma.
        dataset_has_decimal_commas: Whether another column has decimal commas.

    Returns:
        "." or ",", or None if `values` are not numbers in such a format.

    Raises:
        InvalidValueError: If `values` mix both decimal separators.
    """
    if not values.str.contains(_FORMATTED_NUMBER).all():
        return None
    if values.str.contains(r"^[\d.-]*$").all():
        # Values with exactly three decimals, mixed with integers below 1000, are grouped integers.
        is_small = values.str.contains(r"^-?(?:0|[1-9]\d{0,2})$")
        may_be_grouped = not is_small.all() and (is_small | values.str.contains(GROUPED_BY_POINTS)).all()
        return "," if may_be_grouped and (dataset_has_decimal_commas or is_small.sum() >= 3) else None
    stripped = values.str.replace_all(NUMBER_AFFIX, "")
    has_unit = (stripped != values).any()
    if stripped.str.contains(SPACE_SEPARATOR).any():
        return _infer_space_grouped_separator(stripped, has_unit)
    comma_values = stripped.filter(stripped.str.contains(",", literal=True))
    point_values = stripped.filter(stripped.str.contains(".", literal=True))
    if comma_values.str.contains(GROUPED_BY_COMMAS).all():
        is_number = has_unit or _has_thousands_commas(stripped, comma_values, comma_may_be_decimal)
        return "." if is_number else None
    has_points_and_comma = comma_values.str.contains(GROUPED_BY_POINTS)
    if not (has_points_and_comma | comma_values.str.contains(_DECIMAL_COMMA_NUMBER)).all():
        return None
    is_grouped = point_values.str.contains(GROUPED_BY_POINTS)
    if is_grouped.all():
        return "," if has_unit or len(point_values) else None
    if has_unit or has_points_and_comma.any():
        raise InvalidValueError(point_values.filter(~is_grouped).min(), _MIXED_SEPARATORS_MESSAGE)
    return None


def _has_thousands_commas(values: pl.Series, comma_values: pl.Series, comma_may_be_decimal: bool) -> bool:
    """Return whether the commas in `values` are thousands separators, not decimal or list separators."""
    if values.str.contains(r"\.|,0\d\d,|,.*,0").any():
        return True
    # Values with exactly three decimals would not be mixed with integers.
    excludes_decimals = not comma_may_be_decimal or values.str.contains(r"^-?[1-9]\d*$").any()
    return excludes_decimals and comma_values.str.contains(r"^-?\d\d?,|,0").any()


def _infer_space_grouped_separator(values: pl.Series, has_unit: bool) -> str | None:
    """Return the decimal separator of `values` like 1 234,50, or None for id lists and fixed-width codes."""
    if not (values.str.contains(GROUPED_BY_SPACES) | values.str.contains(r"^-?\d{1,4}(?:[.,]\d+)?$")).all():
        return None
    separators = [separator for separator in ",." if values.str.contains(separator, literal=True).any()]
    if len(separators) > 1:
        point_values = values.filter(values.str.contains(".", literal=True))
        raise InvalidValueError(point_values.min(), _MIXED_SEPARATORS_MESSAGE)
    if separators:
        return separators[0]
    return "." if has_unit or values.str.contains(rf"^-?\d\d?{SPACE_SEPARATOR}").any() else None


def has_decimal_commas(values: pl.Series) -> bool:
    """Return whether the commas in `values` are decimal separators, as opposed to list separators.

    For example, 20,43 is either one number or two ids if the file format allows a decimal comma.

    Raises:
        InvalidValueError: If `values` are ambiguous.
    """
    comma_values = values.filter(values.str.contains(",", literal=True))
    if comma_values.is_empty() or not values.str.contains(_DECIMAL_COMMA_NUMBER).all():
        return False
    if values.str.contains(r",0\d|,\d{7}|-|[eE]").any():
        return True
    left, right = (comma_values.str.split(",").list.get(index) for index in (0, 1))
    has_round_fractions = right.is_in(["0", "5", "25", "50", "75"]).all()
    if _compute_item_overlap(parse_lists(values, ",")) < 0.5 or has_round_fractions:
        return True
    if right.str.len_bytes().max() == 1:
        if left.str.len_bytes().max() != 1 or len(comma_values) == len(values) or (left == right).any():
            return True
    elif len(comma_values) < len(values) or len(comma_values) >= 50:
        # Among 50 or more decimal numbers, some fractional parts would start with a zero.
        return False
    raise InvalidValueError(
        comma_values.min(),
        "may be a number with a decimal comma or a list of two items. Add the column to `numeric` or `lists`",
    )


def infer_list_separator(values: pl.Series) -> str:
    """Return the item separator of `values`, which are known to be lists."""
    return next(
        (separator for separator in _LIST_SEPARATORS if values.str.contains(separator, literal=True).any()),
        ",",
    )


def are_bracketed_lists(values: pl.Series) -> bool:
    """Return whether all `values` have the list syntax `[a, b]` or `{a,b}`, excluding `{GUID}`.

    Native lists are formatted as `[a, b]` before type inference.
    """
    return values.str.contains(BRACKETED_LIST).all() and values.str.contains(r"[\[,]").any()


def are_lists(values: pl.Series) -> bool:
    """Return whether `values` are lists of items, and not text like "Portland, OR" or a user agent."""
    if are_bracketed_lists(values):
        return True
    if not values.str.contains_any(list(_LIST_SEPARATORS)).any():
        return False
    separator, values = infer_list_separator(values), _sample_values(values)
    lists = parse_lists(values, separator)
    if _has_recurring_items(lists, separator) or are_vectors(values):
        return True
    # Padded lists all have the same length and the same first or last item, so test them without padding.
    unpadded = lists.list.eval(pl.element().filter(~pl.element().is_in(_PADDING_TOKENS)))
    removed_counts = (lists.list.len() - unpadded.list.len()).to_numpy()
    is_padded = bool(np.mean(removed_counts > 1) >= 0.25)
    return is_padded and _has_recurring_items(unpadded, separator)


def _has_recurring_items(lists: pl.Series, separator: str) -> bool:
    if separator in "\x02|^" and lists.list.len().n_unique() > 1:
        return True
    has_words = separator == " " and not flatten_lists(lists).str.contains(r"\d").all()
    return (not has_words or _are_word_sets(lists)) and _compute_item_overlap(lists) >= 0.2


def _are_word_sets(lists: pl.Series) -> bool:
    """Return whether distinct `lists` are combinations of a closed set of words, such as genres.

    This requires at least 1.5 lists per distinct word, and at most 25% of the words to occur once, which
    excludes names and titles. Pairs such as "JFK LAX" and phrases with a connective, such as "New York to
    Boston", are excluded because their word order is significant.
    """
    word_counts = flatten_lists(lists).unique_counts().to_numpy()
    if len(lists) < max(_MIN_WORD_COMBINATIONS, 1.5 * len(word_counts)):
        return False
    lengths = lists.list.len()
    if (lengths == 2).all() or _has_connective(lists.filter(lengths > 2)):
        return False
    has_duplicates = (lists.list.n_unique() < lists.list.len()).to_numpy()
    return bool((word_counts == 1).sum() <= 0.25 * len(word_counts) and has_duplicates.mean() <= 0.01)


def _has_connective(lists: pl.Series) -> bool:
    """Return whether one word is an inner item of at least 90% of `lists`, each of 3 or more items."""
    if len(lists) < _MIN_WORD_COMBINATIONS:
        return False
    inner_words = flatten_lists(lists.list.eval(pl.element().slice(1, pl.len() - 2).unique()))
    return bool(inner_words.unique_counts().to_numpy().max() >= 0.9 * len(lists))


def are_vectors(values: pl.Series) -> bool:
    """Return whether `values` are equal-length lists of floats or binary flags, as opposed to ids."""
    lists = parse_lists(_sample_values(values), infer_list_separator(values))
    lists = lists.filter(lists.list.len() > 0)
    if lists.list.len().n_unique() != 1 or len(lists[0]) < 2:
        return False
    items = lists.explode()
    numbers = parse_numbers(items, NumberFormat(decimal_comma=True), text_is_missing=True)
    are_floats = (numbers > numbers.floor()).any() or (
        items.str.contains(r"\.0$").all() and not are_padded_ids(lists)
    )
    return not numbers.has_nulls() and (are_floats or set(items.unique()) == {"0", "1"})


def _compute_item_overlap(lists: pl.Series) -> float:
    """Return the fraction of distinct last items of multi-item `lists` that also occur as a first item."""
    last_items = lists.filter(lists.list.len() > 1).list.last().unique()
    return int(last_items.is_in(lists.list.first().implode()).sum()) / max(len(last_items), 1)


def _sample_values(values: pl.Series) -> pl.Series:
    """Return a deterministic sample of `values` that is independent of their order."""
    return values if len(values) <= _SAMPLE_SIZE else values.sort().gather_every(len(values) // _SAMPLE_SIZE)
