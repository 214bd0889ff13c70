"""Defines `rnnjax.doctor`, which says why a run is slow and what helps."""

from typing import Any

from flax import nnx

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import printable
from rnnjax._src.config.overrides import Overrides, override_list
from rnnjax._src.config.root import Config, ConfigSource, read_config
from rnnjax._src.doctor.diagnose import diagnose
from rnnjax._src.doctor.installation import check_installation
from rnnjax._src.doctor.wording import diagnosis_card, installation_lines, run_lines
from rnnjax._src.runtime.jax_scope import default_semantics, jax_scope
from rnnjax._src.tasks.task import Objective
from rnnjax._src.training.job import build_job, prepare_data


class Diagnosis:
    """What `rnnjax.doctor` returns. It prints as the command does, and `summary` is what --json prints."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self.summary = summary

    def __repr__(self) -> str:
        lines = list(installation_lines(self.summary["installation"]))
        if "verdict" in self.summary:
            lines += ["", *run_lines(self.summary)]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        return diagnosis_card(self.summary)


@default_semantics()
def doctor(
    config: ConfigSource | None = None,
    *,
    data: object = None,
    model: nnx.Module | None = None,
    objective: Objective | None = None,
    overrides: Overrides = (),
) -> Diagnosis:
    """Checks the installation and, given a config, measures where its run would spend its time.

    The arguments are those of `rnnjax.train`. It takes about a minute, reads some batches of an iterator, and writes
    nothing but caches.
    """
    if config is None:
        if data is not None or model is not None or objective is not None or overrides:
            raise ConfigError(
                "doctor: data, a model, an objective and overrides go with a config. Name one, or pass {}."
            )
        return Diagnosis({"installation": check_installation()})

    def config_with(more_overrides: list[str]) -> Config:
        return read_config(config, [*override_list(overrides), *more_overrides], data, model, objective)

    settings = config_with([])
    # The real run may have a callback that logs the monitored metric, so an unknown monitor is no error here.
    job = build_job(settings, prepare_data(settings, data), model, objective, has_callbacks=True)
    with jax_scope():
        installation = check_installation()
        findings = diagnose(settings, job, config_with=config_with, module=model, objective=objective)
    return Diagnosis({**findings, "installation": installation})
