"""Linux and terminal plumbing. Nothing here knows of engines or recovery.

- `wire` (`Message`, `Codec`, `Channel`, `AsyncChannel`) sends typed messages over the private
  sockets of `unix`, on which `listener` accepts connections.
- `processes` (`Child`, `wait_for_exit`) runs helper programs. `death_notice` tells of a death
  before the kernel reports the exit.
- `tasks` starts background work, `waiting` has its deadlines, and `scarcity` carries it through a
  lack of descriptors.
- `host_memory`, `cgroups` and `device_usage` tell how much memory there is, and
  `out_of_memory` whether the kernel has killed for it.
- `console`, `tracebacks` and `units` shape what is printed. A server prints through `outlet`,
  and its children through `relay`.
- `libc` calls the C library.
"""
