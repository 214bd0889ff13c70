"""Runs the command line, and turns errors into a message and an exit status.

It imports JAX only once the arguments are known to be good, so that `--help` and a typing mistake answer at once.
"""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import NoReturn

from rnnjax._src.base.errors import RnnjaxError, TrainingError, suggest
from rnnjax._src.base.files import to_json
from rnnjax._src.base.log import printable
from rnnjax._src.cli.arguments import add_commands

# The exit statuses other than 0.
FAILED = 1
BAD_CALL = 2
INTERRUPTED = 130


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the parser of `rnnjax` itself, and those of its subcommands by name."""
    parser = argparse.ArgumentParser("rnnjax", description="Fast training of recurrent networks.", allow_abbrev=False)
    parser.add_argument("--version", action="store_true", help="print the version")
    return parser, add_commands(parser)


def parse_arguments(words: Sequence[str]) -> tuple[str | None, argparse.Namespace]:
    """Returns the subcommand, or None for `--version`, and its arguments. Exits with a message if they are wrong."""
    parser, commands = _parsers()
    if words and words[0] == "--json":  # it may also come before the subcommand
        words = [*words[1:2], "--json", *words[2:]]
    if words and words[0] in commands and "--" in words:  # which `parse_intermixed_args` does not honour
        return words[0], commands[words[0]].parse_args(words[1:])
    if words and words[0] in commands:
        return words[0], commands[words[0]].parse_intermixed_args(words[1:])  # overrides may follow --out

    if words and not words[0].startswith("-"):
        parser.error(f"unknown command {words[0]!r}. {suggest(words[0], commands)}")
    arguments = parser.parse_args(words)
    if not arguments.version:
        parser.error(f"name a command: {', '.join(commands)}")
    return None, arguments


@contextlib.contextmanager
def _signals_end_the_process() -> Iterator[None]:
    """Makes SIGINT and SIGTERM exit at once. Training puts handlers of its own over these, in order to save first.

    Python's own KeyboardInterrupt is lost when it lands in JAX's garbage-collection hook.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, lambda received, _: os._exit(128 + received))
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


@_signals_end_the_process()
def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, by default that of this process, and returns its exit status."""
    owns_process = argv is None
    command, arguments = parse_arguments(sys.argv[1:] if argv is None else list(argv))
    if command is None:
        from rnnjax import __version__

        print(f"rnnjax {__version__}")
        return 0
    if getattr(arguments, "coordinator", None):
        _run_distributed(command, arguments, owns_process)
    return _run(command, arguments, owns_process)


def _run_distributed(command: str, arguments: argparse.Namespace, owns_process: bool) -> NoReturn:
    """Runs a subcommand as one of several processes, and exits."""
    # Gloo prints to descriptor 1 itself, so that becomes stderr, and the result goes to a copy of the real one.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        status = _run(command, arguments, owns_process)
    except SystemExit as stop:
        status = int(stop.code or 0)
    except Exception:
        traceback.print_exc()
        status = FAILED
    if status == FAILED:  # at a normal exit JAX waits five minutes for the other processes, which may be gone
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _run(command: str, arguments: argparse.Namespace, owns_process: bool) -> int:
    """Runs a subcommand, and returns its exit status. An error that a user can meet is printed without a traceback."""
    try:
        _run_and_print(command, arguments, owns_process)
    except RnnjaxError as error:
        _print_error(str(error))
        return FAILED if isinstance(error, TrainingError) else BAD_CALL
    except ImportError as error:
        remedy = "A library is missing, or two do not fit together. Install rnnjax again, and see `pip check`."
        _print_error(f"{error}. {remedy}")
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`, which is no failure
        with contextlib.suppress(OSError):
            sys.stdout.close()
    except (OSError, MemoryError) as error:
        _print_error(f"{_describe_system_error(error)}. Fix that and run the command again.")
        _flush_or_discard_stdout()
        return FAILED
    return 0


def _run_and_print(command: str, arguments: argparse.Namespace, owns_process: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the result
        if owns_process:
            _prepare_process(command)
        from rnnjax._src.cli.commands import run_command

        result = run_command(command, arguments)
    if result:
        document, text = result
        print(to_json(document) if arguments.json else printable(text), flush=True)


def _prepare_process(command: str) -> None:
    """Does what must happen before JAX is imported."""
    from rnnjax._src.base.hardware import hold_threads_to_quota

    if isinstance(sys.__stdout__, io.TextIOWrapper):
        sys.__stdout__.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a label's letters
    hold_threads_to_quota()
    if command in ("train", "sweep"):  # the other imports take about as long as the C++ compiler
        from rnnjax._src.ops.cpu.toolchain import build_meanwhile

        build_meanwhile()


def _print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def _describe_system_error(error: OSError | MemoryError) -> str:
    reason = getattr(error, "strerror", None) or str(error) or "out of memory"
    filename = getattr(error, "filename", None)
    return f"{filename}: {reason}" if filename else reason


def _flush_or_discard_stdout() -> None:
    """Discards output that cannot be written, or Python would try again at exit, with a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
