"""Row sharding of embedding tables, and the collectives that exchange their rows."""
