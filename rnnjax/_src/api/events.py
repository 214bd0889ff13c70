"""The user's callbacks: the `Event` that they get, and calling them after each validation."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnjax._src.api.predictor import Predictor
from rnnjax._src.base.errors import ConfigError, TrainingError
from rnnjax._src.base.host_arrays import set_aside
from rnnjax._src.base.wording import first_line
from rnnjax._src.config.root import Config
from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.state import Arrays, fetch_params
from rnnjax._src.storage.history import OWN_ENTRIES, Record
from rnnjax._src.storage.progress import TrialFailure
from rnnjax._src.tasks.sampling import Sampling
from rnnjax._src.training.loop import Loop
from rnnjax._src.training.trial_state import TrialState


class Event:
    """What a callback is given after each validation.

    Attributes:
        step: the number of updates so far.
        metrics: this validation's record in metrics.jsonl, like {"step": 50, "train_loss": ..., "val": {"loss": ...}}.
        params: {"layer/...": array}: a copy of the weights that were validated. With `train.ema` they are the average.
        config: the `Config` of the run, or of the sweep's trial.

    Examples:
        >>> def stop_when_good(event):
        ...     if event.metrics["val"]["loss"] < 0.01:
        ...         event.stop()
    """

    def __init__(self, record: Record, params: Arrays, config: Config, predictor: Predictor) -> None:
        self.step: int = record["step"]
        self.metrics = copy.deepcopy(record)
        self.params = params
        self.config = config
        self._predictor = predictor
        validated = record.get("val", {})
        self._taken_names = {*record, *OWN_ENTRIES, *validated, *(f"val_{name}" for name in validated)}
        self._logged: dict[str, float | None] = {}
        self._stops = False
        self._is_over = False

    def __repr__(self) -> str:
        return f"<rnnjax.Event: step {self.step:,}>"

    def predict(
        self, data: object, *, lengths: ArrayLike | None = None, probabilities: bool = False, quantiles: bool = False
    ) -> Any:
        """Predicts with this step's weights, as `Run.predict` does."""
        return self._predictor.answer(self.params, data, lengths, probabilities=probabilities, quantiles=quantiles)

    def generate(
        self,
        prompt: str = "",
        *,
        length: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> str:
        """Writes text with this step's weights, as `Run.generate` does."""
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
        return self._predictor.generate(self.params, prompt, length=length, seed=seed, sampling=sampling)

    @property
    def model(self) -> Any:
        """A copy of your own module with this step's weights, as `Run.model` is."""
        return self._predictor.module(self.params)

    def log(self, values: Mapping[str, ArrayLike]) -> None:
        """Adds numbers to this validation's record, and so to the history and the logs. One can be `train.monitor`."""
        self._require_present("log")
        if not isinstance(values, Mapping):
            raise ConfigError(f"event.log takes a dict like {{'mine': 1.0}}, not {values!r:.60}.")
        for name, value in values.items():
            if not isinstance(name, str) or not name or name in self._taken_names:
                raise ConfigError(
                    f"event.log: {name!r} is no free name. Use a text other than {sorted(self._taken_names)}."
                )
            self._logged[name] = self.metrics[name] = _as_number(name, value)

    def stop(self) -> None:
        """Ends training after this validation. The run is scored and saved as if it had stopped early."""
        self._require_present("stop")
        self._stops = True

    def _require_present(self, method: str) -> None:
        if self._is_over:
            raise ConfigError(f"event.{method}: step {self.step:,} is past. Call it inside the callback.")


def _as_number(name: str, value: ArrayLike) -> float | None:
    """Returns a scalar as a float, or None, as in JSON, if it is not finite."""
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "fiubV":  # bfloat16 is of the kind V
        raise ConfigError(f"event.log: {name!r} must be one number, but is {value!r:.60}.")
    number = float(array.item())
    return number if math.isfinite(number) else None


UserCallback = Callable[[Event], object]


def callback_list(callbacks: Iterable[UserCallback] | UserCallback | None) -> list[UserCallback]:
    """Checks what Python passed as `callbacks=`. One function stands for a list of it."""
    if callbacks is None:
        return []
    listed: list[Any] = [callbacks]
    if isinstance(callbacks, Iterable) and not isinstance(callbacks, str):
        listed = list(callbacks)
    for callback in listed:
        if not callable(callback) or isinstance(callback, type):
            raise ConfigError(
                f"callbacks= takes functions like callback(event), not {callback!r:.60}. Registered ones are named in "
                "train.callbacks."
            )
    return listed


class CallbackFailure(TrialFailure):
    """A callback has raised in a sweep's trial."""

    def __init__(self, error: BaseException, step: int) -> None:
        self.reason = f"a callback raised {type(error).__name__} at step {step:,}: {first_line(error, 300)}"
        super().__init__(self.reason)


class TrialCallbacks:
    """The callbacks of one run or trial: those that its config names, and then those that Python passed.

    Attributes:
        error: what one of them has raised.
    """

    def __init__(self, config: Config, passed: Sequence[UserCallback]) -> None:
        self.config = config
        self.error: BaseException | None = None
        self._passed = passed

    @functools.cached_property
    def _functions(self) -> list[UserCallback]:
        return [*(spec.make() for spec in self.config.train.callbacks), *self._passed]

    def __bool__(self) -> bool:
        return bool(self.config.train.callbacks or self._passed)

    def call(self, trial: TrialState, params: Arrays, predictor: Predictor) -> None:
        """Calls each with the trial's latest record. Only the leading process does, and tells the others."""
        event = Event(trial.records[-1], params, self.config, predictor)
        if distributed.leads():
            try:
                for function in self._functions:
                    function(event)
            except BaseException as error:  # whatever it is, what has been trained is saved first
                self.error = error
        event._is_over = True
        logged, stops, failure = distributed.exchange([event._logged, event._stops, self.error and repr(self.error)])[0]
        trial.records[-1].update(logged)
        trial.progress.stopped = stops
        if failure and self.error is None:
            self.error = TrainingError(f"a callback raised {failure} in process 0.")


class CallbackObserver:
    """Shows each validation to its trial's callbacks. It is the `Observer` of the loop's `Validation`.

    Args:
        callbacks: those of each trial in the loop.
        predictor: what all of them predict with.
        in_sweep: a callback that raises fails its trial, and does not stop the loop.
    """

    def __init__(self, callbacks: Mapping[TrialState, TrialCallbacks], predictor: Predictor, in_sweep: bool) -> None:
        self._callbacks = callbacks
        self._predictor = predictor
        self._in_sweep = in_sweep

    def __call__(self, loop: Loop, trials: dict[int, TrialState]) -> set[int]:
        weights = fetch_params(loop.programs, loop.state)
        cut_short = set()
        for place, trial in trials.items():
            callbacks = self._callbacks[trial]
            params = {name: set_aside(array) for name, array in weights[place].items()}
            callbacks.call(trial, params, self._predictor)
            if callbacks.error is None:
                continue
            cut_short.add(place)
            if self._in_sweep:
                trial.failure = CallbackFailure(callbacks.error, trial.step)
            else:
                loop.stop()
        return cut_short
