"""goodbooks-10k, a benchmark for retrievers."""

from pathlib import Path
from typing import Any

import polars as pl

from lit_ctr.data.datasets.readers import DatasetFiles, read_feature_table, read_frame
from lit_ctr.data.retrieval.module import RetrievalDataModule

MIN_LIKED_RATING = 4


class GoodbooksDataModule(RetrievalDataModule):
    """goodbooks-10k (Zajac, 2017): six million ratings of 10,000 books, in time order.

    The events are the ratings of 4 or 5. Each user's last event is the test row, and the one before it
    validates. A book is named by its title and authors, and the authors are its only attribute.

    Args:
        folder: The directory that contains `ratings.csv` and `books.csv`, or Parquet copies of them.
    """

    def __init__(self, folder: str | Path, **kwargs: Any) -> None:
        files = DatasetFiles(folder, "https://github.com/zygmuntz/goodbooks-10k")
        columns = ("user_id", "book_id", "rating")
        ratings = read_frame(
            files.open_file("ratings.csv", "ratings.parquet"), columns, integer_columns=columns
        )
        book_source = files.open_file("books.csv", "books.parquet")
        books = read_feature_table(book_source, ("book_id", "title", "authors"), integer_columns=["book_id"])
        events = ratings.filter(pl.col("rating") >= MIN_LIKED_RATING).drop("rating")
        later_count = pl.int_range(pl.len()).reverse().over("user_id")
        defaults: dict[str, Any] = {
            "tables": {"book_id": books},
            "item_name": ["title", "authors"],
            "categorical": "authors",
            "ignore": "title",
        }
        super().__init__(
            train=events.filter(later_count > 1),
            val=events.filter(later_count == 1),
            test=events.filter(later_count == 0),
            user="user_id",
            item="book_id",
            **defaults | kwargs,
        )
