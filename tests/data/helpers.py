"""Datasets whose rows are identifiable in a batch: each row's sample weight is its index plus one."""

import polars as pl
import torch

from lit_ctr import CTRDataModule
from tests.helpers import make_click_frame


def make_numbered_frame(row_count, seed=0):
    return make_click_frame(row_count, seed).with_columns(number=pl.int_range(1, row_count + 1))


def prepare_numbered_data(train, **options):
    data = CTRDataModule(train, label="click", weight="number", **options)
    data.prepare()
    return data


def get_row_indices(batches):
    return (concatenate_batches(batches, "weight").long() - 1).tolist()


def concatenate_batches(batches, name):
    return torch.cat([batch[name] for batch in batches])
