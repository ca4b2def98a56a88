"""Starts the engines, notices their failures, and recovers."""
