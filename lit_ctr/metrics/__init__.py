"""Evaluation metrics in NumPy. This package does not import torch."""
