"""Starts the engines, notices their failures, and carries out what the policy decides.

`main.supervise` runs a replica, and `client` talks to one that runs. Begin with `replica`.
Over several hosts one supervisor is the `leader`, and each other one a `follower`.
"""
