"""The public port. It stays open while engines come and go."""
