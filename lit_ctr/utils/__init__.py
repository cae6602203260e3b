"""Utilities that are not specific to CTR prediction. This package does not import torch."""
