"""Linux and terminal plumbing. Nothing here knows of engines or recovery.

- `wire` (`Message`, `Codec`, `Channel`, `AsyncChannel`) sends typed messages over the private
  sockets of `unix`.
- `processes` (`Child`, `wait_for_exit`) runs helper programs. `death_notice` tells of a death
  before the kernel reports the exit. `waiting` has `first_of`.
- `host_memory`, `cgroups` and `device_usage` tell how much memory there is, and
  `out_of_memory` whether the kernel has killed for it.
- `console`, `tracebacks` and `units` shape what is printed.
- `libc` calls the C library.
"""
