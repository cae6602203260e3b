"""Find catalog items by the names that people type, such as a book's title without its series."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
import polars as pl

from lit_ctr.errors import DataError
from lit_ctr.sources.source import format_value

DOMINANCE_RATIO = 5
"""Of several matches, one is selected if its weight, from its popularity, is this many times any other."""
INEXACT_MATCH_WEIGHT = 0.1
"""The factor on the weight of a match that is spelled differently, and again if its subtitle was omitted."""
MAX_SUGGESTIONS = 5
_MAX_COMPARED_NAMES = 100
_MAX_COMPARED_LENGTH = 60
_MIN_SIMILARITY = 0.5
_MIN_SUBSTRING_LENGTH = 4
_ARTICLES = "(?:the|an?)"


class ItemNameIndex:
    """Maps names to item indices, ignoring case, accents, spaces, punctuation and a leading article.

    A name also matches without its suffix in brackets or its subtitle, and when it is followed by the value
    of the second column, such as the author. The name of a series matches its first volume.

    Args:
        ids: The id of each item, for error messages.
        names: One row per item. The first column has its name, which may be null.
        event_counts: The popularity of each item, of shape (items,).
    """

    def __init__(self, ids: pl.Series, names: pl.DataFrame, event_counts: np.ndarray) -> None:
        self._ids, self._names, self._event_counts = ids, names.cast(pl.String), event_counts
        name = pl.first()
        stem = _strip_suffixes(name)
        variants = [name, stem, stem.str.replace(r"(?:;|:\D|\s[-–—]\s|\sor,).*", "")]
        keys = [self._compute_keys(variant) for variant in (*variants, _extract_series(name))]
        if names.width > 1:
            first_author = pl.nth(1).str.replace(",.*", "")
            surname = first_author.str.replace(r".*\s", "")
            # The prefix is added first, so that the initial of "A. S. Byatt" is not removed as an article.
            qualifiers = [self._compute_keys("by " + text) for text in (first_author, surname, pl.nth(1))]
            qualifiers.append(qualifiers[0].str.strip_prefix("by"))
            keys += [key + qualifier for key in keys for qualifier in qualifiers]
        frames = (key.to_frame("key").with_row_index() for key in keys)
        self._keys = pl.concat(frames).filter(pl.col("key") != "").unique(maintain_order=True)

    def find_matches(self, names: Sequence[str]) -> list[np.ndarray]:
        """Return the indices of the items that match each of `names`."""
        keys = _to_keys(names)
        matches = self._keys.filter(pl.col("key").is_in(keys.implode())).group_by("key").agg("index")
        indices_by_key = dict(matches.iter_rows())
        return [np.array(indices_by_key.get(key, []), np.intp) for key in keys]

    def select_match(self, name: str, matches: np.ndarray) -> int:
        """Return the item that `name` means, given its result of `find_matches`.

        Raises:
            DataError: If there is no match, or several that are about equally likely.
        """
        if not len(matches):
            suggestions = self.suggest_items(name)
            remedy = f"The closest are {self._format_items(suggestions)}" if len(suggestions) else "Omit it"
            raise DataError(f"No item has the {self._names.columns[0]} {format_value(name)}. {remedy}.")
        if len(matches) == 1:
            return int(matches[0])
        weights = self._compute_weights(name, matches)
        order = np.argsort(-weights, stable=True)
        if weights[order[0]] >= DOMINANCE_RATIO * weights[order[1]]:
            return int(matches[order[0]])
        raise DataError(
            f"The {self._names.columns[0]} {format_value(name)} matches {len(matches):,} items: "
            f"{self._format_items(matches[order])}. Pass one of these, or its id."
        )

    def suggest_items(self, name: str) -> np.ndarray:
        """Return the indices of up to `MAX_SUGGESTIONS` items with a similar name, the most similar first."""
        if not (key := _to_keys([name]).item()[:_MAX_COMPARED_LENGTH]):
            return np.zeros(0, np.intp)
        trigrams = list({key[start : start + 3] for start in range(max(len(key) - 2, 1))})
        shared_count = pl.col("key").str.extract_many(trigrams, overlapping=True).list.n_unique()
        candidates = self._keys.top_k(
            _MAX_COMPARED_NAMES, by=shared_count - pl.col("key").str.len_chars() / 100
        )
        similarities: dict[int, float] = {}
        for index, candidate in candidates.iter_rows():
            similarity = SequenceMatcher(None, key, candidate[:_MAX_COMPARED_LENGTH]).ratio()
            similarity = 1.0 if len(key) >= _MIN_SUBSTRING_LENGTH and key in candidate else similarity
            if similarity >= max(_MIN_SIMILARITY, similarities.get(index, 0)):
                similarities[index] = similarity
        indices = sorted(similarities, key=lambda index: (-similarities[index], -self._event_counts[index]))
        return np.array(indices[:MAX_SUGGESTIONS], np.intp)

    def _compute_keys(self, text: pl.Expr) -> pl.Series:
        """Evaluate `text` for every item, and normalize it."""
        return self._names.select(_normalize_names(text)).to_series()

    def _compute_weights(self, name: str, matches: np.ndarray) -> np.ndarray:
        """Return how likely `name` is to mean each of `matches`."""
        stem, text = _strip_suffixes(pl.first()), pl.lit(name.strip().lower())
        differences = self._names[matches].select(
            spelling=(pl.first().str.to_lowercase() != text) & (stem.str.to_lowercase() != text),
            subtitle=~_normalize_names(text).str.starts_with(_normalize_names(stem)),
        )
        weights = (self._event_counts[matches] + 1) * INEXACT_MATCH_WEIGHT ** differences.to_numpy().sum(
            axis=1
        )
        if differences["subtitle"].all():
            return weights
        # An item with that entire name takes precedence over the first volume of a series of that name.
        is_series = _normalize_names(_extract_series(pl.first())).eq_missing(_normalize_names(text))
        return np.where(
            self._names[matches].select(is_series).to_series() & differences["subtitle"], 0, weights
        )

    def _format_items(self, indices: np.ndarray) -> str:
        indices = indices[:MAX_SUGGESTIONS]
        names = (" by ".join(filter(None, row[:2])) for row in self._names[indices].iter_rows())
        ids = self._ids.gather(indices)
        return ", ".join(f"{name!r} ({ids.name} {id!r})" for name, id in zip(names, ids, strict=True))


def _to_keys(names: Sequence[str]) -> pl.Series:
    return pl.DataFrame([pl.Series(names, dtype=pl.String)]).select(_normalize_names(pl.first())).to_series()


def _strip_suffixes(names: pl.Expr) -> pl.Expr:
    """Remove the bracketed text at the end of `names`, such as a series or a year."""
    return names.str.replace(r"(?:\s*(?:\([^()]*\)|\[[^\[\]]*\]))+\s*$", "")


def _extract_series(names: pl.Expr) -> pl.Expr:
    """Return the series of each of `names` that ends like `(Series, #1)`, and null for the others."""
    return names.str.extract(r"\(([^()#]+?),?\s*#1\)\s*$")


def _normalize_names(names: pl.Expr) -> pl.Expr:
    """Return the lowercase letters and digits of `names`, or a name itself if it has only punctuation."""
    words = (
        names.str.normalize("NFKD")
        .str.to_lowercase()
        .str.replace(rf", {_ARTICLES}\s*($|[(\[:])", " $1")  # As in "Matrix, The (1999)".
        .str.replace_all(r"[\u0300-\u036f'’\u02bc]", "")
        .str.replace_all("&", " and ", literal=True)
        .str.replace_all(r"[^\p{L}\p{M}\p{N}]+", " ")
        .str.strip_chars()
        .str.replace_all(rf"^{_ARTICLES} | ", "")
    )
    return pl.when(words != "").then(words).otherwise(names.str.strip_chars())
