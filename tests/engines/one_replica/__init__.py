"""Tests that share one replica of each real engine, with snapshots, in any order."""
