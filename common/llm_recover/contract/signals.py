"""How the supervisor reaches a process that cannot answer on its lifeline."""

import signal

# For a process whose interpreter is held. In one that runs, the handler could crash.
PRINT_STACKS = signal.SIGRTMIN + 5
WAKE_SOCKETS = "wake-*.sock"
