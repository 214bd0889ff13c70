"""Declares the subcommands of `rnnjax`, and the arguments of each."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import NamedTuple


def _config_and_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the built-in 'quickstart'")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="like model.encoder.size=64")
    parser.add_argument("--out", metavar="DIR", help="the directory to write (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="continue from where it was stopped")


def _init(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="like data.decimal=,")
    parser.add_argument(
        "--target", metavar="COLUMN", action="append", default=[], help="what to predict; may be repeated"
    )
    parser.add_argument("-o", "--output", metavar="CONFIG", help="default: the file's name with .yaml, here")
    parser.add_argument(
        "--task", choices=("forecast", "regression", "classification", "language_model", "seq2seq", "ctc")
    )
    parser.add_argument("--series", metavar="COLUMN", help="the id column of a table with many series, or several: a,b")
    parser.add_argument("--horizon", metavar="N", type=int, help="steps to forecast")


def _train(parser: ArgumentParser) -> None:
    _config_and_overrides(parser)
    parser.add_argument("--profile", action="store_true", help="write a JAX profiler trace of a few updates")
    group = parser.add_argument_group("several processes", "Under Slurm's srun, the count and the id come from Slurm.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0; starts jax.distributed")
    group.add_argument("--processes", metavar="N", type=int, help="how many processes take part")
    group.add_argument("--process-id", metavar="I", type=int, help="the number of this process, from 0")


def _optional_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", nargs="?")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[])


def _evaluate(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR")
    parser.add_argument(
        "--data", metavar="FILE", action="append", help="score every example in this file; twice for aligned files"
    )


def _predict(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "-o", "--output", metavar="OUT", help=".csv, .parquet, .npy, .npz or .txt (default: CSV on stdout)"
    )
    parser.add_argument("--probabilities", action="store_true", help="a column per class in place of the label")


def _backtest(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("-o", "--output", metavar="OUT", help=".csv or .parquet (default: CSV on stdout)")
    parser.add_argument("--stride", metavar="N", type=int, help="rows between two origins (default: the horizon)")
    parser.add_argument("--last", metavar="N", type=int, help="only the latest N origins (default: all, or 3 to refit)")
    parser.add_argument("--refit", action="store_true", help="train a new model for each origin")
    parser.add_argument("--level", metavar="P", type=float, help="the share of truths inside the interval, like 0.9")
    parser.add_argument(
        "--false-alarms", metavar="P", type=float, default=0.001, help="of validation rows (default: 0.001)"
    )


def _generate(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR")
    parser.add_argument("--prompt", metavar="TEXT", default="", help="the text to continue")
    parser.add_argument("--length", metavar="N", type=int, default=200, help="the most new tokens (default: 200)")
    parser.add_argument("--temperature", metavar="T", type=float, default=1.0, help="0 takes the likeliest token")
    parser.add_argument("--top-k", metavar="K", type=int, help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", metavar="P", type=float, help="draw from the fewest tokens that hold this share")
    parser.add_argument("--seed", metavar="N", type=int, default=0)


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR")
    parser.add_argument("--format", choices=("onnx", "stablehlo", "safetensors"), help="default: as OUT's suffix says")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="StableHLO is text if it ends in .mlir")
    parser.add_argument("--state", action="store_true", help="take and give the state, to read a sequence in pieces")
    parser.add_argument(
        "--window",
        metavar="N",
        nargs="?",
        type=int,
        const=True,
        help="read only the latest window, by default as long as in training; with --state, keep that as the state",
    )
    parser.add_argument("--lengths", action="store_true", help="take the length of each padded sequence")
    parser.add_argument("--probabilities", action="store_true", help="give class probabilities in place of the label")
    parser.add_argument("--quantiles", action="store_true", help="give every quantile in place of the median")


def _compare(parser: ArgumentParser) -> None:
    parser.add_argument("runs", metavar="DIR", nargs="+", help="a run, or a sweep for its kept runs")
    parser.add_argument(
        "-o", "--output", metavar="OUT", help=".html for the table and overlaid curves, .png or .svg, or .csv"
    )


def _cache(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove all that can be made again")


def _common(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout, and nothing else")
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="first import this module or .py file, for the parts that it registers; may be repeated",
    )


class _Command(NamedTuple):
    """Describes a subcommand to argparse."""

    summary: str
    add_arguments: Callable[[ArgumentParser], None] | None = None


_COMMANDS = {
    "init": _Command("write a config for a data file, and say what was guessed", _init),
    "train": _Command("train a model from a config", _train),
    "sweep": _Command("train and rank the trials of a config's sweep section", _config_and_overrides),
    "doctor": _Command(
        "check the installation; with a config, say why its run is slow and what helps", _optional_config
    ),
    "eval": _Command("score a run on its own held-out data, or on a new file", _evaluate),
    "compare": _Command("show the scores of runs beside the keys in which they differ", _compare),
    "predict": _Command("predict for a new file", _predict),
    "backtest": _Command("forecast from past rows of a table, beside the truth and a baseline", _backtest),
    "generate": _Command("write text with a language model or a seq2seq model", _generate),
    "export": _Command("write a run's model for another runtime", _export),
    "source": _Command(
        "print the C++ that is generated for a config's cells, or else for the last cell used", _optional_config
    ),
    "cache": _Command("show what the cache holds, or clear it", _cache),
    "schema": _Command("print the JSON Schema of configs, for an editor"),
}


def add_commands(parser: ArgumentParser) -> dict[str, ArgumentParser]:
    """Adds every subcommand to the parser, and returns their own parsers by name."""
    subparsers = parser.add_subparsers(metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        _common(subparser)
        if command.add_arguments:
            command.add_arguments(subparser)
    return dict(subparsers.choices)
