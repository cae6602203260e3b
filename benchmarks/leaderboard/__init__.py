"""The leaderboard of `docs/leaderboard.md`: its recipes, fits, results file and table."""
