"""Feature types, type inference, and the encoding of raw values as arrays. Does not import torch."""

# ruff: noqa: F401 (every name here is exported)

from lit_ctr.columns.categorical import CategoricalFeature, TokenColumn, hash_tokens
from lit_ctr.columns.column import Column, EncodedBuffer
from lit_ctr.columns.column_encoder import ColumnEncoder, EncodedArrays, ValueFlagDetector
from lit_ctr.columns.feature_spec import FeatureSpec
from lit_ctr.columns.fitting import (
    extend_feature_spec,
    fit_feature_spec,
    infer_timestamp_parser,
)
from lit_ctr.columns.labels import (
    check_binary_labels,
    compute_label_scales,
    is_class_weighted,
    normalize_labels,
    read_groups,
    read_row_weights,
    weights_to_row_counts,
)
from lit_ctr.columns.parsing import InvalidValueError
from lit_ctr.columns.profile import ColumnProfile
from lit_ctr.columns.settings import EncoderSettings, NumericEncoding, TimeUnit, parse_duration
from lit_ctr.columns.timestamps import (
    TimestampParser,
    compute_sortable_times,
    compute_time_sort_keys,
    find_sorted_time_column,
)
from lit_ctr.columns.value_cache import ParsedValueCache
from lit_ctr.columns.vocabulary import FIRST_TOKEN_INDEX
