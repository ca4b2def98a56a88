"""What has happened to requests, for the metrics. Health probes and scrapes do not count."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    resent: int = 0  # from their start
    resumed: int = 0  # from their last token
    failed: Counter[int] = field(default_factory=Counter)  # by the gateway's own status code
