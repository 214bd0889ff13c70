"""Runs inside a `Worker`'s process: reads a request from each line of stdin, and answers it with a line of JSON."""

import json
import os
import sys
from collections.abc import Callable

from benchmark import causes, cell_timing, features, kernels, language_model, latency, measure, streaming, transcription
from benchmark.worker import Result


def _measurement(name: str) -> Callable[..., Result]:
    for module in (causes, cell_timing, features, kernels, language_model, latency, streaming, transcription):
        if hasattr(module, name):
            return getattr(module, name)
    return getattr(measure, name)


def serve() -> None:
    """Answers requests until stdin ends. What a measurement raises is its answer, under "error"."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for an answer
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            result = _measurement(function)(**arguments)
        except Exception as error:
            first_line = str(error).partition("\n")[0][:300]
            result = {"error": f"{type(error).__name__}: {first_line}"}
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    serve()
