"""Carries out each command of the command line, and returns its result both for --json and as text."""

import collections
import importlib
import io
import json
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rnnjax._src.api.compare import compare
from rnnjax._src.api.contents import read_run
from rnnjax._src.api.run import load, trained_run
from rnnjax._src.api.training_call import train_run
from rnnjax._src.base.cache import cache_root
from rnnjax._src.base.cache_size import cache_entries, cache_limit, clear_cache
from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.files import user_path, write_output
from rnnjax._src.base.wording import format_bytes, list_some
from rnnjax._src.cli.printing import score_table, side_by_side
from rnnjax._src.config.root import Config
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.report.spreadsheet import to_csv
from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.devices import split_cores

if TYPE_CHECKING:
    import pandas as pd

_ARRAY_SUFFIXES = (".npy", ".npz")
_TABLE_SUFFIXES = (".csv", ".parquet")


class Result(NamedTuple):
    """What a command prints: the document with --json, and else the text."""

    document: dict[str, Any]
    text: str


def _default_out(config: str, resume: bool) -> Path:
    """Returns the first of runs/NAME, runs/NAME-2 and so on that is free, or when resuming the last that is taken."""
    name = Path(config).stem
    taken = []
    free = Path("runs", name)
    while free.exists():
        taken.append(free)
        free = Path("runs", f"{name}-{len(taken) + 1}")
    return taken[-1] if resume and taken else free


def _train(arguments: Namespace) -> Result:
    out = arguments.out or _default_out(arguments.config, arguments.resume)
    contents = train_run(
        arguments.config,
        overrides=arguments.overrides,
        data=None,
        model=None,
        out=out,
        resume=arguments.resume,
        profile=arguments.profile,
    )
    run = trained_run(contents, says_verdict=arguments.json)  # the text below has it
    summary = run.summary
    timing = summary["timing"]
    headline = (
        f"Trained {summary['steps']:,} steps on {summary['device']} at {timing['step_ms']:.3g} ms a step "
        f"(compiling took {timing['compile_s']:.1f} s). The weights of step {summary['best_step']:,} are in {out}."
    )
    closing = f"{summary['verdict']} See {Path(out, 'report.html')}."
    if summary.get("refit"):
        headline += " Predictions come from a second model, trained for as many steps on all rows."
    return Result(summary, f"{headline}\n{score_table(summary)}\n{closing}")


def _sweep(arguments: Namespace) -> Result:
    from rnnjax._src.sweep import leaderboard, results, sweep  # Optuna takes a while to import

    out = arguments.out or _default_out(arguments.config, arguments.resume)
    summary = sweep.run_sweep(
        arguments.config, out=out, resume=arguments.resume, overrides=arguments.overrides, owns_process=True
    ).summary
    trials = summary["trials"]
    metric = summary["metric"]
    complete = [trial for trial in results.best_first(summary) if trial["state"] == "complete"]
    lines = [
        f"{leaderboard.tally([trial['state'] for trial in trials], len(trials))}.",
        leaderboard.ranking(complete[: leaderboard.SHOWN], metric),
        f"{out} has results.csv, report.html, best.yaml and the best runs.",
    ]
    return Result(summary, "\n".join(lines))


def _doctor(arguments: Namespace) -> Result:
    from rnnjax._src.doctor.doctor import doctor

    diagnosis = doctor(arguments.config, overrides=arguments.overrides)
    return Result(diagnosis.summary, str(diagnosis))


def _init(arguments: Namespace) -> Result:
    from rnnjax._src.cli.init.command import init

    written = init(
        arguments.file,
        targets=arguments.target,
        output=arguments.output,
        overrides=arguments.overrides,
        task=arguments.task,
        series=arguments.series,
        horizon=arguments.horizon,
    )
    lines = [f"- {guess}" for guess in written["guesses"]]
    config = written["output"]
    argument = f"./{config}" if config.startswith("-") else config  # or it would be read as a flag
    lines.append(f"Wrote {config}. Next: rnnjax train {shlex.quote(argument)}")
    return Result(written, "\n".join(lines))


def _evaluate(arguments: Namespace) -> Result:
    run = load(arguments.run)
    files = arguments.data
    if not files:
        scores = run.evaluate()
    elif len(files) == 1:
        scores = run.evaluate(files[0])
    elif len(files) == 2 and run.config.task.target_layout is TargetLayout.TEXT:
        scores = run.evaluate(files)
    else:
        raise ConfigError("--data names one file, or for pairs two aligned ones.")
    return Result(scores, score_table(scores))


def _compare(arguments: Namespace) -> Result:
    frame = compare(arguments.runs, out=arguments.output)
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    closing = f"Wrote {arguments.output}." if arguments.output else "To overlay their curves, add -o compare.html."
    return Result({"runs": rows, "output": arguments.output}, f"{side_by_side(rows)}\n{closing}")


def _output_beside_input(arguments: Namespace) -> Path | None:
    output = user_path(arguments.output, "-o") if arguments.output else None
    if output and os.path.realpath(output) == os.path.realpath(user_path(arguments.file, "FILE")):
        raise ConfigError(f"-o {output} would overwrite the input. Choose another name.")
    return output


def _backtest(arguments: Namespace) -> Result:
    output = _output_beside_input(arguments)
    frame = load(arguments.run).backtest(
        arguments.file,
        stride=arguments.stride,
        last=arguments.last,
        refit=arguments.refit,
        level=arguments.level,
        false_alarms=arguments.false_alarms,
    )
    if output is None:
        return _printed_predictions(frame)
    write_output(output, _table_file(frame, output.suffix))
    return Result({"rows": len(frame), "output": str(output)}, f"Wrote {len(frame):,} rows to {output}.")


def _predict(arguments: Namespace) -> Result:
    output = _output_beside_input(arguments)
    run = read_run(arguments.run).final
    as_array = output is not None and output.suffix in _ARRAY_SUFFIXES
    distribution = run.predictor.gives_distribution(
        probabilities=arguments.probabilities, quantiles=False, as_frame=not as_array
    )
    query, predicted = run.predictor.predict(run.params, arguments.file, distribution)
    if output is None:
        return _printed_predictions(query.as_frame(predicted))

    result = query.as_array(predicted) if as_array else query.as_frame(predicted)
    if query.as_text and not as_array and output.suffix not in _TABLE_SUFFIXES:
        content = query.as_text(predicted).encode()
    elif output.suffix == ".txt" and run.predictor.config.task.target_layout is TargetLayout.TEXT:
        # One line for each text keeps the file aligned with its sources.
        content = "".join(" ".join(text.splitlines()) + "\n" for text in predicted.ravel()).encode()
    elif as_array:
        content = _array_file(result, output.suffix)
    else:
        content = _table_file(result, output.suffix)
    write_output(output, content)
    return Result({"rows": len(result), "output": str(output)}, f"Wrote {len(result):,} rows to {output}.")


def _printed_predictions(frame: "pd.DataFrame") -> Result:
    rows = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15) or "[]")
    return Result({"rows": len(frame), "predictions": rows}, to_csv(frame).removesuffix("\n"))


def _array_file(predictions: ArrayLike, suffix: str) -> bytes:
    try:
        array = np.asarray(predictions)
    except ValueError:
        raise ConfigError(
            f"-o: the predictions differ in length, which {suffix} cannot hold. Write .csv or .txt."
        ) from None
    content = io.BytesIO()
    if suffix == ".npy":
        np.save(content, array)
    else:
        np.savez(content, y=array)
    return content.getvalue()


def _table_file(frame: "pd.DataFrame", suffix: str) -> bytes:
    if suffix == ".parquet":
        return frame.to_parquet(index=False)
    return to_csv(frame).encode()


def _generate(arguments: Namespace) -> Result:
    text = load(arguments.run).generate(
        arguments.prompt,
        length=arguments.length,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
    )
    return Result({"prompt": arguments.prompt, "text": text}, text)


def _export(arguments: Namespace) -> Result:
    written = load(arguments.run).export(
        arguments.output,
        format=arguments.format,
        state=arguments.state,
        window=False if arguments.window == 0 else arguments.window,
        lengths=arguments.lengths,
        probabilities=arguments.probabilities,
        quantiles=arguments.quantiles,
    )
    lines = [f"Wrote {written['output']}."]
    for side, label in (("inputs", "in"), ("outputs", "out")):
        for name, tensor in written.get(side, {}).items():
            shape = ", ".join(map(str, tensor["shape"]))
            lines.append(f"  {label:<4}{name}: {tensor['dtype']} [{shape}]")
    for key in ("features", "future_features"):
        if key in written:
            lines.append(f"  {key.replace('_', ' ')}: {written[key]}")
    if "window" in written:
        lines.append(f"  window: the latest {written['window']:,} steps")
    if "series" in written:
        lines.append(f"  series: the place, from 0, among {list_some(written['series'])}; or -1 for a new one")
    return Result(written, "\n".join(lines))


def _source(arguments: Namespace) -> Result:
    from rnnjax._src.api.sources import generated_sources

    sources = generated_sources(arguments.config, arguments.overrides)
    text = "\n".join(f"// ======== {name} ========\n\n{source}" for name, source in sources.items())
    return Result(sources, text)


def _cache(arguments: Namespace) -> Result:
    limit = cache_limit()
    freed = clear_cache() if arguments.clear else 0
    sizes: collections.Counter[str] = collections.Counter()
    for entry in cache_entries():
        sizes[entry.kind] += entry.size
    lines = [f"Removed {format_bytes(freed)}."] if arguments.clear else []
    lines.append(f"{cache_root()} holds {format_bytes(sizes.total())}, of at most {format_bytes(limit)}.")
    lines += [f"  {kind}: {format_bytes(size)}" for kind, size in sizes.most_common()]
    document = {"path": str(cache_root()), "bytes": sizes.total(), "limit": limit, "by_kind": sizes, "freed": freed}
    return Result(document, "\n".join(lines))


def _schema(arguments: Namespace) -> Result:
    schema = Config.model_json_schema()
    return Result(schema, json.dumps(schema, indent=1))


_COMMANDS = {
    "train": _train,
    "sweep": _sweep,
    "init": _init,
    "doctor": _doctor,
    "eval": _evaluate,
    "compare": _compare,
    "predict": _predict,
    "backtest": _backtest,
    "generate": _generate,
    "export": _export,
    "source": _source,
    "cache": _cache,
    "schema": _schema,
}


def _import(name: str) -> None:
    """Imports a file, or a module on the path or in the working directory. What it raises keeps its traceback."""
    absent = ConfigError(f"--import {name}: there is no such module or file. Check the name and the working directory.")
    file = Path(name) if name.endswith(".py") else None
    if file and not file.is_file():
        raise absent
    module = file.stem if file else name
    if not all(module.split(".")):
        raise absent
    sys.path.insert(0, str(file.resolve().parent if file else Path.cwd()))
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):  # and not something that the module imports
            raise absent from None
        raise
    if file and Path(getattr(imported, "__file__", None) or "").resolve() != file.resolve():
        raise ConfigError(f"--import {name}: another module is already called {module!r}. Rename the file.")


def _set_up_devices(arguments: Namespace) -> None:
    """Joins the other processes of a distributed run, or else lets the CPU's cores act as several devices."""
    if arguments.coordinator:
        if not arguments.out:
            raise ConfigError("--coordinator needs --out, the same directory for every process.")
        distributed.join(arguments.coordinator, arguments.processes, arguments.process_id)
    elif arguments.processes is not None or arguments.process_id is not None:
        raise ConfigError("--processes and --process-id need --coordinator HOST:PORT, the address of process 0.")
    else:
        split_cores()


def run_command(name: str, arguments: Namespace) -> Result | None:
    """Runs one command. In a distributed run, every process but the leading one returns None."""
    if name == "train":
        _set_up_devices(arguments)  # before a user's module can start JAX
    elif name == "doctor":
        split_cores()  # as `train` would
    for module in arguments.imports:
        _import(module)
    result = _COMMANDS[name](arguments)
    return result if distributed.leads() else None
