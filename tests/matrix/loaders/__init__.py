"""Runs an engine's loader alone, for models that it cannot serve here."""
