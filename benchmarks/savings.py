"""The time that `llm-recover savings` takes for a long trace. Exits with status 1 if too long."""

import random
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from harness.servers import BIN, run

ROWS = 100_000
MAX_SECONDS = 2
# A clean file, and one as a German spreadsheet saves it: separator, decimal mark, form of a time.
FORMS = {"plain": (",", ".", "%Y-%m-%d %H:%M:%S"), "German": (";", ",", "%d.%m.%Y %H:%M")}


def write_trace(path: Path, separator: str, mark: str, time_form: str) -> None:
    chance = random.Random(0)
    lines = [separator.join(["time", "kind", "gpus", "recovery_seconds"])]
    for _ in range(ROWS):
        moment = datetime(2026, 1, 1) + timedelta(days=chance.uniform(0, 365))
        seconds = f"{chance.uniform(1, 900):.2f}".replace(".", mark)
        lines.append(separator.join([moment.strftime(time_form), "exit", "8", seconds]))
    path.write_text("\n".join(lines))


def main() -> None:
    slowest = 0.0
    with tempfile.TemporaryDirectory() as name:
        for title, form in FORMS.items():
            write_trace(path := Path(name) / "trace.csv", *form)
            began = time.perf_counter()
            run(BIN / "llm-recover", "savings", path).check_returncode()
            seconds = time.perf_counter() - began
            slowest = max(slowest, seconds)
            print(f"{ROWS:,} rows, {title}: {seconds:.2f} s")
    if slowest > MAX_SECONDS:
        sys.exit(f"MISSED: {MAX_SECONDS} s")


if __name__ == "__main__":
    main()
