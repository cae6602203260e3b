"""The data of a retriever: reading a log as sequences, and batching them."""
