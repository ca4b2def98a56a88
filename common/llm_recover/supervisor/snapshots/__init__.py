"""A replica's snapshot: taking it, keeping it and restoring from it."""
