"""The real engines' flags, installation and drill."""
