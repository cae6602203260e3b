"""The state of a retriever: its catalog, and the history of each user. Does not import torch."""
