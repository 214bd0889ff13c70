"""The compiled programs that score and predict, and running them over a set of examples."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from rnnjax._src.base.files import with_nulls
from rnnjax._src.data.batching.examples import PADDING, Examples
from rnnjax._src.data.batching.loader import Loader
from rnnjax._src.engine.sharding import REPLICATED, ROWS
from rnnjax._src.engine.step import EvalBatch
from rnnjax._src.ops.dispatch import raise_kernel_faults
from rnnjax._src.runtime.compilation import Program
from rnnjax._src.runtime.host_table import abstract_arguments, compile_touched_ids, gather_rows
from rnnjax._src.runtime.inputs import block_specs, eval_loader, place_block
from rnnjax._src.runtime.programs import Programs
from rnnjax._src.runtime.state import zero_carry
from rnnjax._src.tasks.tallies import Tallies
from rnnjax._src.tasks.task import Metrics, Outcome

EvalMethod = Literal["score", "predict", "compare"]  # the methods of `Learner` that read a batch
Weights = Mapping[str, Array | np.ndarray]  # on the devices or on the host


class Scores(NamedTuple):
    """The metrics of a model, and of each trivial baseline on the same targets."""

    model: Metrics
    baselines: dict[str, Metrics]
    sums: dict[str, np.ndarray]  # from which the model's follow
    tallies: Tallies


def _like_eval_batch(*, arrays: PyTree, starts: PyTree, carry: PyTree, fresh: PyTree) -> EvalBatch:
    """Returns an `EvalBatch` of shapes, axes or partition specs in place of arrays."""
    return EvalBatch(arrays=arrays, starts=starts, carry=carry, fresh=fresh)


def compile_eval(programs: Programs, method: EvalMethod, examples: Examples) -> Program:
    """Compiles that method of `Learner` for batches of these examples."""
    plan = programs.plan
    loader = eval_loader(programs, examples)
    function = getattr(programs.learner(examples.layout, plan.eval_chunk), method)

    arrays, starts = loader.abstract_block()
    arrays_spec, starts_spec = block_specs(plan)
    batch = _like_eval_batch(arrays=arrays, starts=starts, carry=zero_carry(programs, loader), fresh=np.bool_(True))
    batch_specs = _like_eval_batch(arrays=arrays_spec, starts=starts_spec, carry=ROWS, fresh=REPLICATED)
    trial_axes = _like_eval_batch(arrays=None, starts=None, carry=0, fresh=None)
    params_specs = {name: sharding.spec for name, sharding in programs.shardings.params.items()}
    return programs.compile(
        programs.trial_axis.vmap(function, (0, trial_axes)),
        name=(method, examples.layout, plan.eval_chunk),
        args=(abstract_arguments(programs, programs.shardings.params, loader), batch),
        in_specs=(params_specs, batch_specs),
        out_specs=((REPLICATED, ROWS) if method == "score" else ROWS, ROWS),
    )


def _run_batches(
    programs: Programs,
    method: EvalMethod,
    params: Weights,
    loader: Loader,
    wanted: Callable[[PyTree], PyTree] = lambda result: result,
) -> Iterator[PyTree]:
    """Yields the `wanted` part of each batch's result on the host. Where it can, it fetches one while the next runs."""
    placement = programs.placement
    program = compile_eval(programs, method, loader.examples)
    touched_ids = compile_touched_ids(programs, loader)
    placed = {name: sharding.place(params[name], placement) for name, sharding in programs.shardings.params.items()}
    carry = placement.put(zero_carry(programs, loader), ROWS)
    lag = 1 if programs.plan.read_ahead and not placement.spans_processes else 0

    in_flight: collections.deque[PyTree] = collections.deque()
    borders = range(loader.order.steps + 1)
    with loader.blocks(borders, functools.partial(place_block, programs, loader.examples)) as blocks:
        for step, block in enumerate(blocks):
            weights = placed
            if touched_ids:
                weights = gather_rows(placed, np.asarray(touched_ids(block.arrays, block.starts)), placement)
            fresh = np.bool_(loader.order.starts_streams(step))
            batch = _like_eval_batch(arrays=block.arrays, starts=block.starts, carry=carry, fresh=fresh)
            result, carry = program(weights, batch)
            in_flight.append(wanted(result))
            if len(in_flight) > lag:
                yield jax.tree.map(placement.fetch, in_flight.popleft())
    last = jax.device_get(list(in_flight))
    raise_kernel_faults()
    yield from last


def _total(batch_sums: Iterable[PyTree]) -> PyTree:
    """Adds up the sums of all batches in float64."""
    return jax.tree.map(lambda *sums: np.sum(sums, axis=0, dtype=np.float64), *batch_sums)


def score(programs: Programs, params: Weights, examples: Examples) -> Scores:
    """Scores one model and the task's baselines."""
    task = programs.bundle.task
    loader = eval_loader(programs, examples)
    tallies = Tallies(task, examples)
    batch_sums = []
    example_of_row = loader.order.indices(np.arange(loader.order.steps))
    for indices, (sums, by_example) in zip(
        example_of_row, _run_batches(programs, "score", params, loader), strict=True
    ):
        batch_sums.append(sums)
        tallies.add(indices, *by_example)
    model_sums, baseline_sums, count = _total(batch_sums)
    return Scores(
        model=task.metrics(model_sums | {"count": count}),
        baselines={name: task.metrics(sums | {"count": count}) for name, sums in baseline_sums.items()},
        sums=model_sums,
        tallies=tallies,
    )


def score_trials(programs: Programs, params: Weights, examples: Examples) -> list[Metrics]:
    """Scores each trial of the plan's group."""
    loader = eval_loader(programs, examples)
    model_sums, _, count = _total(_run_batches(programs, "score", params, loader, wanted=operator.itemgetter(0)))
    by_trial = programs.trial_axis.unstack(model_sums | {"count": count})
    return [programs.bundle.task.metrics(sums) for sums in by_trial]


def by_batch(
    programs: Programs, params: Weights, examples: Examples, method: EvalMethod
) -> Iterator[tuple[np.ndarray, PyTree]]:
    """Yields the numbers of each batch's examples, and what "predict" or "compare" gives for them."""
    loader = eval_loader(programs, examples)
    example_of_row = loader.order.indices(np.arange(loader.order.steps))
    for indices, batch in zip(example_of_row, _run_batches(programs, method, params, loader), strict=True):
        is_example = indices != PADDING
        yield indices[is_example], jax.tree.map(operator.itemgetter(is_example), batch)


def predict(
    programs: Programs,
    params: Weights,
    examples: Examples,
    method: EvalMethod = "predict",
    decode: Callable[[PyTree], PyTree] | None = None,
) -> PyTree:
    """Returns what "predict" or "compare" gives for every example, in the order of the examples.

    `decode` is applied to each batch as it arrives, so that the logits of all examples are never held for their labels.
    """
    results = None
    for indices, batch in by_batch(programs, params, examples, method):
        if decode:
            batch = decode(batch)
        if results is None:
            results = jax.tree.map(lambda part: np.empty((len(examples), *part.shape[1:]), part.dtype), batch)
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(batch), strict=True):
            whole[indices] = part
    return results


def _outcome(programs: Programs, params: Weights, examples: Examples) -> Outcome | None:
    """Returns the outputs and the targets of all examples, for a task that has metrics of a whole split."""
    if not programs.bundle.task.reads_whole_splits:
        return None
    return Outcome(*predict(programs, params, examples, "compare"))


def _text_scores(programs: Programs, params: Weights, examples: Examples) -> Metrics:
    if examples.references is None:
        return {}
    return programs.bundle.task.text_metrics(predict(programs, params, examples), examples.references())


def decoded_scores(programs: Programs, params: Weights, examples: Examples) -> Metrics:
    """Returns those of one model's metrics that do not follow from sums."""
    outcome = _outcome(programs, params, examples)
    of_split = {} if outcome is None else programs.bundle.task.split_metrics(outcome.output, outcome)
    return of_split | _text_scores(programs, params, examples)


def held_out_scores(programs: Programs, params: Weights, splits: Mapping[str, Examples]) -> dict[str, Any]:
    """Returns the entries "val", "test" and "baselines" of a run's summary, and those that go into detail.

    The baselines are those of the test split, or of the validation split when there is no test. A score that is not
    finite is None, as it is in JSON.
    """
    task = programs.bundle.task
    found: dict[str, Any] = {"val": None, "test": None, "baselines": {}}
    outcomes = {}
    scores = None
    for split in ("val", "test"):
        if split not in splits:
            continue
        examples = splits[split]
        scores = score(programs, params, examples)
        found[split] = scores.model | _text_scores(programs, params, examples)
        found["baselines"] = scores.baselines
        outcome = _outcome(programs, params, examples)
        if outcome is not None:
            outcomes[split] = outcome
            found[split] |= task.split_metrics(outcome.output, outcome)
            for name, output in outcome.baselines.items():
                found["baselines"][name] |= task.split_metrics(output, outcome)
    if scores is not None:
        found |= task.breakdown(scores.sums, outcomes) | scores.tallies.comparison(found["baselines"])
    return with_nulls(found)
