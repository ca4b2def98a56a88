"""`python -m small_engine MODEL`: serves as a stock engine, or protected."""

import logging
import sys

from llm_recover.errors import RecoverError
from small_engine.recover import plugin
from small_engine.settings import SettingsError, read_settings


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    args = plugin.parser().parse_args()
    lifeline = plugin.activate(args)
    # Imported only now: a process that becomes the supervisor has no use for torch.
    if lifeline is None:
        from small_engine import stock

        stock.serve(read_settings(args))
    else:
        from small_engine.recover import protected

        with lifeline.failures_reported():
            protected.serve(read_settings(args), lifeline)


if __name__ == "__main__":
    try:
        main()
    except (SettingsError, RecoverError) as error:
        sys.exit(f"small_engine: {error}")
