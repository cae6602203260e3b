"""Measure `sasrec-goodbooks` on five books per user: `python -m benchmarks.short_histories goodbooks-10k`.

The target is the user's test book. The model and the popularity baseline exclude only the five books.
"""

import argparse
from typing import Any

import numpy as np
import polars as pl

from lit_ctr import GoodbooksDataModule, from_pretrained

BOOK_COUNT = 5
TOP_K = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The directory of the dataset's files.")
    parser.add_argument("--users", type=int, default=5000, help="The number of sampled users.")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    data: Any = GoodbooksDataModule(options.data)
    model = from_pretrained("sasrec-goodbooks")
    popular_books = (
        data.train["book_id"].value_counts(sort=True)["book_id"].head(BOOK_COUNT + TOP_K).to_list()
    )
    histories = pl.concat([data.train, data.val]).group_by("user_id").agg(history="book_id")
    users = data.test.join(histories.filter(pl.col("history").list.len() >= BOOK_COUNT), "user_id")
    users = users.sort("user_id").sample(options.users, seed=0)
    selectors = {
        "The latest five": lambda history: history[-BOOK_COUNT:],
        "Five at random, in any order": lambda history: rng.choice(
            history, BOOK_COUNT, replace=False
        ).tolist(),
    }
    print(f"| Books | Hit rate at {TOP_K} | Popularity |\n|---|---|---|")
    for name, select_books in selectors.items():
        hits = []
        for target, history in users.select("book_id", "history").iter_rows():
            books = select_books(history)
            baseline = [book for book in popular_books if book not in books][:TOP_K]
            hits.append([target in model.recommend({"history": books}, TOP_K)["book_id"], target in baseline])
        print(f"| {name} |", *(f"{rate:.4f} |" for rate in np.mean(hits, axis=0)), flush=True)


if __name__ == "__main__":
    main()
