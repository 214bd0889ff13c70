"""One call of training: the session, any refit on all rows, and the report."""

import os
from collections.abc import Iterable

from flax import nnx

from rnnjax._src.api.contents import RunContents
from rnnjax._src.api.events import UserCallback
from rnnjax._src.api.failures import skippable
from rnnjax._src.api.refit import with_refit, without_refit
from rnnjax._src.api.reporting import write_report
from rnnjax._src.api.session import opened_session
from rnnjax._src.base.cache_size import keep_cache_within_limit
from rnnjax._src.base.errors import ConfigError
from rnnjax._src.config.overrides import Overrides
from rnnjax._src.config.root import ConfigSource
from rnnjax._src.runtime import distributed
from rnnjax._src.storage.saved_run import SavedRun
from rnnjax._src.tasks.task import Objective


def train_run(
    source: ConfigSource,
    *,
    overrides: Overrides,
    data: object,
    model: nnx.Module | None,
    objective: Objective | None = None,
    callbacks: Iterable[UserCallback] = (),
    out: str | os.PathLike[str] | None,
    resume: bool = False,
    profile: bool = False,
    saved_run: SavedRun | None = None,
) -> RunContents:
    """Does the work of `rnnjax.train`. `saved_run` is a run in memory to go on with; a directory has its own."""
    if out is None and (resume or profile):
        raise ConfigError(f"{'resume' if resume else 'profile'}=True needs out=, the directory of the run.")
    keep_cache_within_limit()
    with opened_session(
        source,
        overrides=overrides,
        data=data,
        model=model,
        objective=objective,
        callbacks=callbacks,
        out=out,
        resume=resume,
        saved_run=saved_run,
    ) as session:
        session.train(profile=profile)
        run = session.finish()
        if "verdict" not in run.summary:  # it was interrupted
            return run
        with skippable("the refit"):
            run = with_refit(run, session.dataset) if run.predictor.config.train.refit else without_refit(run)
            if run.path and distributed.leads() and not (run.path / "report.html").exists():
                with skippable("the report"):
                    write_report(run, session.dataset, run.path)
        return run
