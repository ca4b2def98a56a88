"""Starts, asks, kills and measures servers, for `drill`, `demo` and the benchmarks.

`background` runs a command or a replica, and `client.CompletionClient` asks it.
`leftovers.Leftovers` finds what it has left behind. `activities.announced` shows a wait.
"""
