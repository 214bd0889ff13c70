"""Assembles a batch from windows of a table's encoded rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from rnnjax._src.data.batching.examples import Batch, Layout


@dataclasses.dataclass(frozen=True)
class WindowLayout(Layout):
    """Stores one row for each time step, and makes an example from a window of rows and the horizon after it.

    The stored arrays are:
        values: the scaled numeric inputs, then the targets that are not inputs.
        codes: the level of each categorical input.
        observed: whether each target is present.
        spread: one unit of each target, where each series has a scale of its own.
        level: what a z-score of 0 stands for there.
        weights: the weight of each row's targets in the loss, if the user gives one.
        first: in streams, whether a series starts at the row.
        origin: in streams, whether the prediction from the row is scored.
        season_ago: the targets one season before the row, for each season.
        phases: the row's place in each season, where rows are absent so that it cannot be counted.
        window_mean, naive_error: what `Batch` describes under these names.

    Attributes:
        window: the rows that the model reads.
        horizon: the rows after the window that are read, as targets or as known-future inputs.
        per_step: whether every row of the window has a target.
        inputs: the number of numeric inputs.
        levels: the number of levels of each categorical input, or 0 for one that is embedded and stays a number.
        targets: the targets' columns in `values`, or none when predicting.
        future: the features of x that are known ahead.
        carried: whether the examples are the chunks of streams.
        seasons: the steps in each season that has a baseline.
    """

    window: int
    horizon: int
    per_step: bool
    inputs: int
    levels: tuple[int, ...]
    targets: tuple[int, ...]
    future: tuple[int, ...] = ()
    carried: bool = False
    seasons: tuple[int, ...] = ()

    @property
    def span(self) -> int:
        return self.window + self.horizon

    def assemble(self, rows: dict[str, Shaped[Array, "batch span ..."]]) -> Batch:
        features = self._features(rows)
        batch = Batch(x=features[:, : self.window], lengths=None)
        if self.carried:
            batch = batch._replace(resets=rows["first"][:, : self.window])
        if self.future:
            known = self._at_targets(features[..., np.array(self.future)])
            batch = batch._replace(future=known.reshape(len(features), -1, self.horizon, len(self.future)))
        if self.targets:
            batch = self._with_targets(batch, rows)
        elif "spread" in rows:  # the scale at each row from which a forecast is made
            origins = slice(0 if self.carried else self.window - 1, self.window)
            batch = batch._replace(spread=rows["spread"][:, origins], level=rows["level"][:, origins])
        return batch

    def _features(self, rows: dict[str, Array]) -> Float[Array, "batch span features"]:
        values = rows["values"]
        features = [values[..., : self.inputs]]
        for column, levels in enumerate(self.levels):
            codes = rows["codes"][..., column]
            features.append(jax.nn.one_hot(codes, levels) if levels else 1 + codes[..., None])
        return jnp.concatenate(features, axis=-1, dtype=values.dtype)

    def _with_targets(self, batch: Batch, rows: dict[str, Array]) -> Batch:
        targets = jnp.stack([rows["values"][..., column] for column in self.targets], axis=-1)
        mask = self._at_targets(rows["observed"])
        if self.carried:
            mask &= jnp.repeat(rows["origin"][:, : self.window], self.horizon or 1, axis=1)[..., None]
        batch = batch._replace(y=self._at_targets(targets), mask=mask)
        if self.horizon:
            batch = batch._replace(history=targets[:, : self.window])
        if "spread" in rows:
            batch = batch._replace(spread=self._at_targets(rows["spread"]), level=self._at_targets(rows["level"]))
        if "weights" in rows:
            batch = batch._replace(weights=self._at_targets(rows["weights"]))
        if "season_ago" in rows:
            by_season = [self._last_known_season(rows, number) for number in range(len(self.seasons))]
            batch = batch._replace(season_ago=jnp.concatenate(by_season, axis=-1))
        if "window_mean" in rows:
            batch = batch._replace(window_mean=rows["window_mean"][:, : self.window])
        if "naive_error" in rows:
            batch = batch._replace(naive_error=self._at_targets(rows["naive_error"]))
        return batch

    def _last_known_season(self, rows: dict[str, Array], number: int) -> Float[Array, "batch steps targets"]:
        """Returns the seasonal naive forecast of that season.

        Each step ahead goes by the first one at its place in the season, since only that looks back into the history.
        """
        season = self.seasons[number]
        season_ago = jnp.split(rows["season_ago"], len(self.seasons), axis=-1)[number]
        if "phases" not in rows:
            return self._at_targets(season_ago, period=season)

        def of_one_forecast(values: Array, phases: Array) -> Array:
            first_step = jnp.full(season, self.horizon).at[phases].min(jnp.arange(self.horizon))
            return values[first_step[phases]]

        values = self._at_targets(season_ago)
        phases = self._at_targets(rows["phases"])[..., number].reshape(-1, self.horizon)
        return jax.vmap(of_one_forecast)(values.reshape(*phases.shape, -1), phases).reshape(values.shape)

    def _at_targets(
        self, rows: Shaped[Array, "batch span ..."], period: int | None = None
    ) -> Shaped[Array, "batch steps ..."]:
        """Picks the rows at which an example's targets lie. The steps ahead repeat after `period`."""
        ahead = np.arange(self.horizon) % (period or self.horizon or 1)
        if self.horizon and self.carried:  # a forecast is made from every row of the window
            return rows[:, (np.arange(self.window)[:, None] + 1 + ahead).ravel()]
        if period is not None and period < self.horizon:
            return rows[:, self.window + ahead]
        if self.horizon:
            return rows[:, self.window :]
        if self.per_step:
            return rows
        return rows[:, self.window - 1 :]
