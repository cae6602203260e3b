"""A log in which each user reads consecutive items of one genre."""

import numpy as np
import polars as pl

from lit_ctr import RetrievalDataModule

GENRES = ["crime", "poetry", "travel", "science"]
ITEMS_PER_GENRE = 30
ITEM_COUNT = len(GENRES) * ITEMS_PER_GENRE
START_TIME = 1_700_000_000


def get_next_item(item, distance=1):
    return item - item % ITEMS_PER_GENRE + (item + distance) % ITEMS_PER_GENRE


def make_log(user_count=200, length=8, first_user=0):
    """Return the events in time order. User u starts at item u, modulo `ITEM_COUNT`."""
    users = np.tile(np.arange(first_user, first_user + user_count), length)
    steps = np.arange(length).repeat(user_count)
    items = get_next_item(users % ITEM_COUNT, steps)
    return pl.DataFrame({"user": users, "item": items, "time": START_TIME + 3600 * steps + users})


def make_item_table():
    items = np.arange(ITEM_COUNT)
    return pl.DataFrame({"item": items, "genre": np.array(GENRES)[items // ITEMS_PER_GENRE]})


def make_user_table(user_count=200):
    users = np.arange(user_count)
    return pl.DataFrame({"user": users, "shelf": np.array(GENRES)[users % ITEM_COUNT // ITEMS_PER_GENRE]})


def create_data(train=None, **options):
    return RetrievalDataModule(
        make_log() if train is None else train, **{"user": "user", "item": "item", "time": "time"} | options
    )
