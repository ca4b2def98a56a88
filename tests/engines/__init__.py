"""The real engines, end to end. Each start takes most of a minute, so tests share them."""
