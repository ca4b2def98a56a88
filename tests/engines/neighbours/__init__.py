"""Engines among peers, stores and routers."""
