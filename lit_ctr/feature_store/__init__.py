"""Features that are looked up by key: target encoding, point-in-time aggregates and feature tables.

This package does not import torch.
"""
