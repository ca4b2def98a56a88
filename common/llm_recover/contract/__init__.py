"""The data that crosses processes. The supervisor and the engines share nothing else.

`control` has the messages on the supervisor's socket, `operations` what it can ask of an engine's
processes, and `roles` who these are. `plans` and `canary` are what the first engine settles, and
`status` is for operators. `hosts` is for a replica that has several.
`plugin.EnginePlugin` is what the supervisor needs of a plugin.
"""
