"""What a `Run` is made of, and reading that from a run directory."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from flax import nnx

from rnnjax._src.api.events import UserCallback
from rnnjax._src.api.predictor import Predictor
from rnnjax._src.base.errors import RunError
from rnnjax._src.base.log import held_notes, note
from rnnjax._src.runtime.jax_scope import default_semantics
from rnnjax._src.runtime.state import Arrays
from rnnjax._src.storage.progress import Progress
from rnnjax._src.storage.run_directory import RunDirectory
from rnnjax._src.storage.saved_run import SavedRun
from rnnjax._src.tasks.objective import PASSED_OBJECTIVE
from rnnjax._src.tasks.task import Objective
from rnnjax._src.training.job import build_bundle, require_fit
from rnnjax._src.training.summary import Summary, unscored_summary


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunContents:
    """A trained run as rnnjax's own code handles it. `Run` is its public face."""

    predictor: Predictor
    params: Arrays
    summary: Summary
    saved_run: SavedRun  # its config, its history and the way to its latest state
    path: Path | None
    data: object = None  # what Python passed in place of a file
    callbacks: Sequence[UserCallback] = ()  # those that Python passed
    callback_error: BaseException | None = None  # what one of them, or of the config's, ended training with
    refitted: "RunContents | None" = None  # under train.refit, the run on all rows

    @property
    def module(self) -> nnx.Module | None:
        """The module that Python passed as the model, if any."""
        return getattr(self.predictor.bundle.network.specs[0], "module", None)

    @property
    def passed_objective(self) -> Objective | None:
        """The function that Python passed as the objective, if any."""
        return self.predictor.bundle.task.objective if self.predictor.config.task.type == PASSED_OBJECTIVE else None

    @property
    def final(self) -> "RunContents":
        """The run to predict with: the refitted one if there is one, and else this one, which was scored."""
        return self.refitted or self


def _read_refit(
    directory: RunDirectory, refit: RunDirectory, model: nnx.Module | None, objective: Objective | None
) -> RunContents:
    try:
        with held_notes():  # they would be those of the run itself
            return read_run(refit.path, model, objective)
    except RunError as error:
        raise RunError(
            f"the refitted model of {directory.path} cannot be opened: {error} Or remove {refit.path}, and train "
            "the run with --resume."
        ) from None


@default_semantics()
def read_run(
    path: str | os.PathLike[str], model: nnx.Module | None = None, objective: Objective | None = None
) -> RunContents:
    """Opens a run directory at its latest intact checkpoint."""
    directory = RunDirectory(path)
    saved_run = directory.saved_run()
    bundle = build_bundle(saved_run.config, saved_run.schema, model, objective)
    snapshot = saved_run.latest()
    if snapshot is None:
        raise RunError(f"{directory.path} has no checkpoint. Restore one from a copy, or train with --resume.")
    require_fit(snapshot.chosen, bundle, "Undo the edit to the model's code.")
    saved_run.note_changed_code(bundle)

    summary = directory.summary(snapshot.step)
    if summary is None:
        note(f"{directory.path} is not finished; these are its weights as of step {snapshot.step:,}.")
        summary = unscored_summary(Progress(**snapshot.progress), saved_run.plan)
    elif not saved_run.records or saved_run.records[-1]["step"] < snapshot.step:
        note(f"{directory.path / 'metrics.jsonl'} ends before step {snapshot.step:,}, and so does the history.")
    records = [record for record in saved_run.records if record["step"] <= snapshot.step]
    refit = directory.refit_of(summary)
    if saved_run.config.train.refit and "verdict" in summary and "refit" not in summary and not directory.is_in_sweep:
        note(f"{directory.path} has not been refitted yet, so it predicts as it was scored. Train it with --resume.")
    return RunContents(
        refitted=_read_refit(directory, refit, model, objective) if refit else None,
        predictor=Predictor(saved_run.config, bundle),
        params=snapshot.chosen,
        summary=summary,
        saved_run=dataclasses.replace(saved_run, records=records),
        path=directory.path,
    )
