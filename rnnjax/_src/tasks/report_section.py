"""A task's section of the report, as plain data, and what a task may ask of a trained run to fill it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float, PyTree, Shaped

from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.tasks.sampling import Sampling


@dataclasses.dataclass(frozen=True)
class Heading:
    """The title of what follows."""

    text: str


@dataclasses.dataclass(frozen=True)
class Paragraph:
    """Running text."""

    text: str


@dataclasses.dataclass(frozen=True)
class Verbatim:
    """Text whose spaces and line breaks are kept."""

    text: str


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows, each of which maps the names of columns to cells."""

    rows: Sequence[Mapping[str, object]]
    shaded: bool = False  # each count is shaded by its share of its row


@dataclasses.dataclass(frozen=True, kw_only=True)
class Line:
    """One line of a chart. A NaN leaves a gap in it."""

    label: str
    x: Shaped[np.ndarray, " points"]
    y: Float[np.ndarray, " points"]
    colour: str | None = None  # by default, that of the model
    width: float | None = None
    dotted: bool = False  # each point is marked


@dataclasses.dataclass(frozen=True, kw_only=True)
class Band:
    """The area between two lines of a chart. A NaN leaves a gap in it."""

    label: str
    x: Shaped[np.ndarray, " points"]
    low: Float[np.ndarray, " points"]
    high: Float[np.ndarray, " points"]
    colour: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineChart:
    """Lines on shared axes, with a legend."""

    description: str  # for a reader who cannot see it
    lines: Sequence[Line]
    x_label: str
    y_label: str
    title: str = ""
    bands: Sequence[Band] = ()
    integer_x: bool = False
    y_from_zero: bool = False
    y_limit: float | None = None  # lines leave the chart above it, so that a far one does not flatten the rest


Block = Heading | Paragraph | Verbatim | Table | LineChart


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The outputs of the model and the baselines, beside the targets, for the first held-out examples."""

    output: Float[np.ndarray, "examples steps outputs"]
    baselines: Mapping[str, Float[np.ndarray, "examples steps _"]]
    y: Shaped[np.ndarray, "examples steps targets"]
    mask: Bool[np.ndarray, "examples steps targets"]  # the targets that count
    origin: str  # like "the test split, from 2021-03-07"
    held_out: int  # the examples of that split, compared or not

    def footnote(self) -> list[Block]:
        """Says how many examples were compared, unless all were."""
        if len(self.y) == self.held_out:
            return []
        return [Paragraph(f"This covers the first {len(self.y):,} of {self.held_out:,} examples.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stretch:
    """Values of one series in its own units, as [pieces, steps, targets]. The steps of a piece are consecutive."""

    times: Shaped[np.ndarray, "pieces steps"]
    values: Float[np.ndarray, "pieces steps targets"]
    band: tuple[np.ndarray, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeriesView:
    """The end of one held-out series of a table, with the predictions for it."""

    title: str
    truth: Stretch
    model: Stretch
    baseline: Stretch
    future: Stretch | None  # the forecast past the end


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableViews:
    """What a report shows of a run that predicts numbers from a table."""

    origin: str  # like "the test split"
    series: Sequence[SeriesView]
    baseline_name: str  # of the one that is drawn
    band_label: str
    errors: Mapping[str, Float[np.ndarray, "origins steps targets"]]  # of "model" and each baseline, on a sample
    naive_error: Float[np.ndarray, "origins 1 targets"]  # what MASE divides those by


class TrainedRun(Protocol):
    """A finished run, as a task sees it while it writes its section."""

    @property
    def baseline_scores(self) -> Mapping[str, Mapping[str, float]]:
        """The metrics of each baseline on the held-out examples."""

    @property
    def summary(self) -> Mapping[str, Any]:
        """The run's summary, with the entries of the task's `breakdown`."""

    @property
    def held_out(self) -> Examples | None:
        """The test split, or else the validation split, or else None."""

    def predict(self, examples: Examples) -> PyTree:
        """Returns what `Task.predict` gives for these examples."""

    def compare(self) -> Comparison | None:
        """Compares as many held-out examples as a report can afford. Returns None if there are none."""

    def table_views(self) -> TableViews | None:
        """Returns views of a few held-out series, or None if the data is no table or nothing was held out."""

    def generate(self, *, length: int, seed: int, sampling: Sampling) -> str:
        """Returns a text that the task's sampler writes without a prompt."""
