"""What the parts of the failover benchmark share."""

import sys
import time

PROMPT = "The three longest rivers in Europe are the"


def say(text):
    print(text, file=sys.stderr, flush=True)


def first_token(server, since=None):
    since = since or time.perf_counter()
    return server.first_token_time(PROMPT) - since


def settle():
    """Engines spin for a moment after their last step. A failure comes at no special time."""
    time.sleep(2)
