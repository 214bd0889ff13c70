"""Each command returns its result twice: for --json, and as text."""

import io
import itertools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from rnnjax._src.cli.printing import score_table, to_csv
from rnnjax._src.run.devices import split_cores
from rnnjax._src.run.run import load
from rnnjax._src.run.train import train
from rnnjax._src.spec.errors import ConfigError
from rnnjax._src.spec.files import write_atomically
from rnnjax._src.spec.notes import printable

Result = tuple[dict[str, Any], str]


def _default_out(config: str, resume: bool) -> Path:
    """runs/NAME, then runs/NAME-2 and so on: the first that is free, or the last that is taken when resuming."""
    name = Path(config).stem
    paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    taken = list(itertools.takewhile(Path.exists, paths))
    if resume and taken:
        return taken[-1]
    return Path("runs", f"{name}-{len(taken) + 1}" if taken else name)


def _train(arguments: Namespace) -> Result:
    split_cores()
    out = arguments.out or _default_out(arguments.config, arguments.resume)
    summary = train(arguments.config, out=out, resume=arguments.resume, overrides=arguments.overrides).summary
    timing = summary["timing"]
    headline = (
        f"Trained {summary['steps']:,} steps on {summary['device']} at {timing['step_ms']:.3g} ms a step "
        f"(compiling took {timing['compile_s']:.1f} s). The weights of step {summary['best_step']:,} are in {out}."
    )
    return summary, f"{headline}\n{score_table(summary)}"


def _evaluate(arguments: Namespace) -> Result:
    scores = load(arguments.run).evaluate(arguments.data)
    return scores, score_table(scores)


def _predict(arguments: Namespace) -> Result:
    output = Path(arguments.output) if arguments.output else None
    if output and output.resolve() == Path(arguments.file).resolve():
        raise ConfigError(f"-o {output} would overwrite the input. Choose another name.")
    query, predicted = load(arguments.run)._predict(arguments.file, arguments.probabilities)
    if output is None:
        frame = query.as_frame(predicted)
        rows = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15) or "[]")
        return {"rows": len(frame), "predictions": rows}, printable(to_csv(frame)).removesuffix("\n")
    content = io.BytesIO()
    result = query.as_array(predicted) if output.suffix in (".npy", ".npz") else query.as_frame(predicted)
    if output.suffix == ".npy":
        np.save(content, result)
    elif output.suffix == ".npz":
        np.savez(content, y=result)
    elif output.suffix == ".parquet":
        result.to_parquet(content, index=False)  # type: ignore[union-attr]
    else:
        content.write(to_csv(result).encode())
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.is_symlink() or (output.exists() and not output.is_file()):  # a rename would replace /dev/stdout
            output.write_bytes(content.getvalue())
        else:
            write_atomically(output, content.getvalue())
    except OSError as error:
        raise ConfigError(f"-o {output}: cannot write it: {error.strerror}. Choose another place.") from None
    return {"rows": len(result), "output": str(output)}, f"Wrote {len(result):,} rows to {output}."


COMMANDS = {"train": _train, "eval": _evaluate, "predict": _predict}
