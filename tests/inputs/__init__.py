"""Pinned inputs."""
