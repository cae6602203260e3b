"""The result type of every leakage test."""

from typing import NamedTuple


class LeakageFinding(NamedTuple):
    """Evidence that a column leaks a label."""

    column: str
    evidence: str
    is_fatal: bool
    """Whether the finding alone raises an error.

    A non-fatal finding is reported only together with a fatal one, since leaks are correlated.
    """
