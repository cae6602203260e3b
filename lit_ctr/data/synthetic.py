"""Synthetic click datasets with known ground-truth click probabilities."""

from typing import NamedTuple

import numpy as np
import polars as pl

PLANTED_PAIR = ("category", "device")
"""Two columns with an interaction of `_PLANTED_PAIR_COEFFICIENT` in every scenario, and no main effects."""
SCENARIO_PAIR = ("age_band", "slot")
"""Two columns whose interaction effect is positive in the first scenario and negative in the others."""
NOISE_COLUMNS = ("noise_category", "noise_number")
"""Columns that are independent of the label."""
SCENARIOS = ("feed", "search", "video")
FEED_LABELS = ("click", "long_view", "like")
"""The binary labels of `feed=True`. `long_view` and `like` are conditional on `click`."""

_SCENARIO_PROBABILITIES = np.array([0.45, 0.35, 0.2])
_SCENARIO_BIAS = np.array([-1.1, -0.6, -1.5])
_SCENARIO_PAIR_COEFFICIENTS = np.array([0.9, -0.9, -0.45])  # Zero mean under `_SCENARIO_PROBABILITIES`.
_PLANTED_PAIR_COEFFICIENT = 1.2
_CATEGORIES = ("books", "food", "games", "garden", "music", "sport", "tools", "travel")
_DEVICES = ("desktop", "phone", "tablet", "tv")
_AGE_BANDS = ("young", "adult", "middle", "senior")
_SLOTS = ("top", "upper", "lower", "bottom")
_TAGS = ("new", "sale", "local", "premium", "bundle", "eco", "gift", "classic")
_EFFECTS_SEED = 2023
_START_DATE = np.datetime64("2024-01-01", "ms")
_ROWS_PER_REQUEST = 5
_MEAN_ITEM_AGE_DAYS = 0.1


class SyntheticDataset(NamedTuple):
    """Synthetic impressions and their ground-truth click probabilities."""

    frame: pl.DataFrame
    """One row per impression. The label column is `click`, and the scenario column is `scenario`."""
    probability: np.ndarray
    """The true click probability of each row, which is the Bayes-optimal prediction. Shape (rows,)."""


def synthetic_clicks(
    rows: int,
    seed: int = 0,
    users: int = 300,
    items: int = 200,
    days: range | None = None,
    feed: bool = False,
) -> SyntheticDataset:
    """Sample impressions from a fixed logistic model.

    The logit is the sum of a scenario bias; main effects of `user_id`, `item_id`, `price` and `tags`; an
    interaction of `category` and `device`; and a scenario-dependent interaction of `age_band` and `slot`.

    Args:
        rows: The number of impressions.
        seed: The seed of the sample. All seeds sample the same distribution.
        users: The number of users.
        items: The number of items, or with `days`, the number of new items per day.
        days: The time range in days, such as `range(3)` for training and `range(3, 4)` for testing. It adds
            the sorted column `time`, and `request_id`, with five impressions of one user per request. The
            exposure and the click rate of each item then decay with its age, whose mean is 0.1 days.
        feed: Whether to add the binary labels `long_view` and `like`, and the continuous label
            `watch_seconds`.

    Returns:
        A named tuple of `frame`, a table with one row per impression and the label `click`, and
            `probability`, the true click probabilities, of shape (rows,).
    """
    tag_effect, user_effect, item_effect = _generate_effects(users, items, days)
    rng = np.random.default_rng(seed if days is None else [seed, days.start])
    user = rng.choice(users, rows, p=_compute_zipf_probabilities(users))
    item = rng.choice(items, rows, p=_compute_zipf_probabilities(items))
    scenario = rng.choice(len(SCENARIOS), rows, p=_SCENARIO_PROBABILITIES)
    category, device, age_band, slot = (
        rng.integers(len(names), size=rows) for names in (_CATEGORIES, _DEVICES, _AGE_BANDS, _SLOTS)
    )
    time_columns, age_penalty = [], np.zeros(rows)
    if days is not None:
        request_indices = np.arange(rows) // _ROWS_PER_REQUEST
        request_starts = request_indices * _ROWS_PER_REQUEST
        day = np.sort(rng.uniform(days.start, days.stop, rows))[request_starts]
        user, scenario, device, age_band = (
            column[request_starts] for column in (user, scenario, device, age_band)
        )
        item_age = rng.exponential(_MEAN_ITEM_AGE_DAYS, rows).clip(max=1)
        item = ((1 + day - item_age) * items).astype(int)
        age_penalty = 0.5 * (item_age / _MEAN_ITEM_AGE_DAYS - 1)
        time_columns = [
            pl.Series("time", _START_DATE + (day * 86_400_000).astype("timedelta64[ms]")),
            _format_ids(f"r{days.start}-", request_indices).alias("request_id"),
        ]
    log_price = rng.normal(size=rows)
    tags = (rng.integers(len(_TAGS), size=(rows, 1)) + np.array([0, 3, 5])) % len(_TAGS)
    has_tag = np.arange(3) < rng.integers(1, 4, size=(rows, 1))

    logit = (
        _SCENARIO_BIAS[scenario]
        + user_effect[user]
        + (item_effect[item] - age_penalty)
        - 0.4 * log_price
        + (tag_effect[tags] * has_tag).sum(axis=1) / has_tag.sum(axis=1)
        + _PLANTED_PAIR_COEFFICIENT * _compute_parity_sign(category, device)
        + _SCENARIO_PAIR_COEFFICIENTS[scenario] * _compute_parity_sign(age_band, slot)
    )
    probability = _sigmoid(logit)

    tag_names = [_gather_names(_TAGS, tags[:, i]).set(pl.Series(~has_tag[:, i]), None) for i in range(3)]
    frame = pl.select(
        *time_columns,
        user_id=_format_ids("u", user),
        item_id=_format_ids("i", item),
        category=_gather_names(_CATEGORIES, category),
        device=_gather_names(_DEVICES, device),
        age_band=_gather_names(_AGE_BANDS, age_band),
        slot=_gather_names(_SLOTS, slot),
        price=pl.Series(np.exp(3 + 0.8 * log_price).round(2)),
        tags=pl.concat_str(tag_names, separator="|", ignore_nulls=True),
        noise_category=_gather_names(tuple("abcdef"), rng.integers(6, size=rows)),
        noise_number=pl.Series(rng.normal(size=rows).round(3)),
        scenario=_gather_names(SCENARIOS, scenario),
        click=pl.Series(rng.random(rows) < probability).cast(pl.Int64),
    )
    if feed:
        click, item_quality = frame["click"].to_numpy(), item_effect[item]
        watch_seconds = click * rng.lognormal(3 + 0.5 * item_quality + 0.4 * (device % 2), 0.8)
        frame = frame.with_columns(
            long_view=pl.Series(watch_seconds > 30).cast(pl.Int64),
            like=click * (rng.random(rows) < _sigmoid(-3 + item_quality + 2 * user_effect[user])),
            watch_seconds=watch_seconds.round(1),
        )
    return SyntheticDataset(frame, probability)


def synthetic_tables(
    users: int = 300, items: int = 200, days: range | None = None
) -> dict[str, pl.DataFrame]:
    """Generate the user and item feature tables of `synthetic_clicks`.

    The columns `activity` and `rating` are noisy measurements of each user's and each item's main effect.

    Args:
        users: The `users` argument of `synthetic_clicks`.
        items: The `items` argument of `synthetic_clicks`.
        days: The `days` argument of `synthetic_clicks`. The item table covers all days up to `days.stop`.

    Returns:
        The tables by join key, `user_id` and `item_id`, for the `tables` argument of `CTRDataModule`.
    """
    _, user_effect, item_effect = _generate_effects(users, items, days)
    return {
        "user_id": _build_table("user_id", user_effect, "activity", "region", ("north", "south", "west")),
        "item_id": _build_table("item_id", item_effect, "rating", "format", ("clip", "film", "live", "show")),
    }


def _build_table(
    key: str, effects: np.ndarray, numeric_column: str, categorical_column: str, categories: tuple[str, ...]
) -> pl.DataFrame:
    indices, noise = np.arange(len(effects)), np.random.default_rng(0).normal(0, 0.3, len(effects))
    return pl.DataFrame(
        {
            key: _format_ids(key[0], indices),
            numeric_column: (3 + effects + noise).round(2),
            categorical_column: _gather_names(categories, indices % len(categories)),
        }
    )


def _generate_effects(
    user_count: int, item_count: int, days: range | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the main effect of each tag, user and item. With `days`, the items start at day -1."""
    rng = np.random.default_rng(_EFFECTS_SEED)
    tag_effects, user_effects = rng.normal(0, 0.4, len(_TAGS)), rng.normal(0, 0.5, user_count)
    item_std, total_item_count = (0.6, item_count) if days is None else (1.3, (1 + days.stop) * item_count)
    return tag_effects, user_effects, rng.normal(0, item_std, total_item_count)


def _sigmoid(logit: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logit))


def _format_ids(prefix: str, indices: np.ndarray) -> pl.Series:
    return prefix + pl.Series(indices).cast(pl.String)


def _compute_zipf_probabilities(count: int) -> np.ndarray:
    weights = 1 / (np.arange(count) + 10)
    return weights / weights.sum()


def _compute_parity_sign(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return +1 where `left` and `right` have equal parity and -1 elsewhere: an XOR with no main effects."""
    return 1 - 2 * ((left + right) % 2)


def _gather_names(names: tuple[str, ...], indices: np.ndarray) -> pl.Series:
    return pl.Series(names).gather(indices)
