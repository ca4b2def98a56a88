"""Starts an engine's processes from a parent that has done their imports.

A fork stands in for the start of a new interpreter, and differs from it in little else: the process
gets the command, the variables and the descriptors that were asked for, and it is the child of
whoever asked. The standard library's fork server offers none of that, and engines rely on it.

- `parent` is the program that the supervisor starts. `imports` does its imports, and `variables`
  notes which variables those depend on.
- `messages` has the request for a process, and `server` answers it.
- `spawning` lets such a process start its own children in the same way.
- `python_command` reads and runs the command of a Python program.
"""
