"""Which models and features work with each engine. `docs/models.md` is generated from here."""
