"""Inference and removal of leading and trailing padding tokens in list columns."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from lit_ctr.columns.parsing import SMALL_BATCH_SIZE, flatten_lists, parse_lists, to_text

_PAD_ALIASES = [
    template.format(word)
    for word in ("pad", "Pad", "PAD", "padding", "PADDING")
    # Splitting `[PAD] a [PAD]` removes the outermost brackets.
    for template in ("{}", "<{}>", "[{}]", "[{}", "{}]", "_{}", "_{}_", "__{}__")
]
PADDING_ALIASES = {
    "0": ["0", "0.", "0.0"],
    "-1": ["-1", "-1.", "-1.0"],
    "<pad>": _PAD_ALIASES,
    "null": ["null", "NULL", "None", "<NA>", "\\N"],
    "": ["", "nan", "NaN"],
}
"""The aliases of each default padding token. `infer_padding` may classify a token as an item instead."""

_MIN_PADDED_VALUES = 20
"""The number of distinct lists that is required to infer any other token as padding."""
_SAMPLE_SIZE = 1_000


class PaddingRule(NamedTuple):
    """A rule that marks a run of `token` longer than `max_leading` or `max_trailing` as padding.

    A limit is 0 at an end that was padded in training, and at both ends for a token that is not an item.
    """

    token: str
    max_leading: int = 0
    max_trailing: int = 0


class ListPadding:
    """Applies the `PaddingRule`s of one column."""

    def __init__(self, rules: Iterable[tuple[str, int, int]]) -> None:
        self._rules = [PaddingRule(*rule) for rule in rules]
        self.aliases = frozenset(text for rule in self._rules for text in _get_aliases(rule.token))

    def find_bounds(self, items: pl.Series, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the offsets of each list in `items`, excluding its padding.

        Args:
            items: The items of all lists, concatenated.
            lengths: The length of each list, of shape (lists,).

        Returns:
            The start and end offsets into `items`, each of shape (lists,).
        """
        ends = lengths.cumsum()
        starts = ends - lengths
        if not (self._rules and len(items)) or items.dtype.is_nested():
            return starts, ends
        outermost = items[np.concatenate([starts, ends - 1]).clip(0, len(items) - 1)]
        outermost_tokens = set(
            to_text(outermost if len(outermost) <= SMALL_BATCH_SIZE else outermost.unique()).to_list()
        )
        for rule in self._rules:
            if outermost_tokens.isdisjoint(_get_aliases(rule.token)):
                continue
            (rows,) = _match_token(outermost, rule.token).reshape(2, -1).any(axis=0).nonzero()
            is_token = _match_token(items[expand_ranges(starts[rows], ends[rows])], rule.token)
            leading, trailing = _measure_end_runs(is_token, ends[rows] - starts[rows])
            ends[rows] -= trailing * (trailing > rule.max_trailing)
            starts[rows] = np.minimum(starts[rows] + leading * (leading > rule.max_leading), ends[rows])
        return starts, ends


def expand_ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, end)` for each pair, as uint32, which is the index type of polars."""
    lengths = ends - starts
    indices = (ends - lengths.cumsum()).astype(np.uint32).repeat(lengths)
    indices += np.arange(len(indices), dtype=np.uint32)
    return indices


def infer_padding(values: pl.Series, separator: str, known_items: Collection[str]) -> tuple[PaddingRule, ...]:
    """Infer the padding rules of a list column.

    Args:
        values: The distinct training lists, as text.
        separator: The separator of their items.
        known_items: Strings that are not padding, as they occur in the item column of a behavior sequence.

    Returns:
        A rule for each token of `PADDING_ALIASES`, and for any other token that occurs only as padding.
    """
    rules = []
    for token, aliases in PADDING_ALIASES.items():
        is_item = any(alias in known_items for alias in aliases)
        rules.append(_infer_rule(_select_lists(values, separator, token), token, is_item))
    sample = parse_lists(values.top_k(_SAMPLE_SIZE), separator)
    if sample.list.len().n_unique() == 1 and (mode := flatten_lists(sample).mode().min()) is not None:
        token = str(mode)
        if token not in ListPadding(rules).aliases and token not in known_items:
            lists = _select_lists(values, separator, token)
            if len(lists) >= _MIN_PADDED_VALUES and _infer_rule(lists, token, False) == PaddingRule(token):
                rules.append(PaddingRule(token))
    return tuple(rules)


def are_padded_ids(lists: pl.Series) -> bool:
    """Return whether `lists` have `_MIN_PADDED_VALUES` or more distinct items, and 0 or -1 as padding."""
    items = flatten_lists(lists)
    return items.n_unique() >= _MIN_PADDED_VALUES and any(
        _match_token(items, token).any() and _infer_rule(lists, token, False) == PaddingRule(token)
        for token in ("0", "-1")
    )


def _select_lists(values: pl.Series, separator: str, token: str) -> pl.Series:
    """Parse the `values` that may contain `token` as lists, and omit the other values."""
    if token in ("<pad>", "null", ""):  # Their aliases have these letters, which are faster to search for.
        values = values.filter(values.str.contains("[PpNn]"))
    alternatives = "|".join(pl.escape_regex(text) for text in _get_aliases(token) if text)
    boundary = rf"""[\s\[\]{{}}'"{pl.escape_regex(separator)}]"""
    pattern = f"(?:^|{boundary})(?:{alternatives})(?:{boundary}|$)"
    values = values.filter(values.str.contains(pattern))
    return parse_lists(values, separator) if len(values) else pl.Series(dtype=pl.List(pl.String))


def _infer_rule(lists: pl.Series, token: str, is_item: bool) -> PaddingRule:
    """Infer the `PaddingRule` of `token` from the lengths of its leading and trailing runs in `lists`.

    Unlike an item, a padding token repeats mainly at the start or the end of a list.
    """
    if lists.is_empty():
        return PaddingRule(token, int(is_item), int(is_item))
    items = flatten_lists(lists)
    items = items.set(pl.Series(_match_token(items, token)), None)  # All its aliases make one run.
    runs = (
        pl.DataFrame({"item": items, "list": np.arange(len(lists)).repeat(lists.list.len())})
        .select(run=pl.struct("list", "item").rle())
        .unnest("run")
        .unnest("value")
    )
    run_lengths, is_token = runs["len"].to_numpy().astype(np.int64), runs["item"].is_null().to_numpy()
    is_first = np.r_[True, np.diff(runs["list"].to_numpy()) > 0]
    is_last = np.r_[is_first[1:], True]
    leading, trailing, inner, entire = (
        run_lengths[is_token & (is_first == first) & (is_last == last)]
        for first, last in [(True, False), (False, True), (False, False), (True, True)]
    )
    item_repeats = (run_lengths[~is_token] - 1).sum() / max(np.count_nonzero(~is_token), 1)

    def is_padding(end_runs: np.ndarray, other_count: int) -> bool:
        repeats = (end_runs - 1).sum()
        return bool(repeats > other_count and repeats > 2 * item_repeats * len(end_runs))

    pads_left = is_padding(leading, trailing.sum() + inner.sum())
    pads_right = is_padding(trailing, leading.sum() + inner.sum())
    if not len(inner) and runs["list"].filter(is_token).is_unique().all():
        # Sources that pad different ends were concatenated, or only the empty lists are padded.
        pads_both = is_padding(leading, len(leading)) and is_padding(trailing, len(trailing))
        if pads_both or (not len(leading) + len(trailing) and is_padding(entire, 0)):
            pads_left = pads_right = True
    item_runs = [inner, leading * (not pads_left), trailing * (not pads_right)]
    limit = int(np.concatenate([*item_runs, entire * (not (pads_left or pads_right))]).max(initial=is_item))
    return PaddingRule(token, 0 if pads_left else limit, 0 if pads_right else limit)


def _get_aliases(token: str) -> list[str]:
    return PADDING_ALIASES.get(token, [token])


def _match_token(items: pl.Series, token: str) -> np.ndarray:
    if items.dtype.is_integer() and token in ("0", "-1"):
        return items.to_numpy() == int(token)
    return to_text(items).is_in(_get_aliases(token)).to_numpy()


def _measure_end_runs(is_token: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the length of the run of `is_token` at the start and at the end of each list."""
    ends = lengths.cumsum()
    starts = ends - lengths
    item_offsets = np.r_[-1, np.flatnonzero(~is_token), len(is_token)]
    first_items, last_items = (
        item_offsets[item_offsets.searchsorted(starts)],
        item_offsets[item_offsets.searchsorted(ends) - 1],
    )
    return np.minimum(first_items, ends) - starts, ends - np.maximum(last_items + 1, starts)
