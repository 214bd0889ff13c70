"""Things the user should hear about: fallbacks, guesses and dropped rows. They go to the `rnnjax` logger."""

import functools
import logging
import sys


class _StderrUnlessConfigured(logging.Handler):
    """Prints to the current stderr, which a progress bar may have replaced, unless the program set up logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not any(type(handler) is logging.StreamHandler for handler in logging.getLogger().handlers):
            print(record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("rnnjax")
logger.setLevel(logging.INFO)
logger.addHandler(_StderrUnlessConfigured())


def say(message: str) -> None:
    logger.info(message)


def note(message: str) -> None:
    logger.warning(f"note: {message}")


@functools.cache
def note_once(message: str) -> None:
    """For facts about the process, such as a missing compiler, that every layer would otherwise repeat."""
    note(message)
