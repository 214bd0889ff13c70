"""Numbers a table's rows by their time where some are absent, so that a season is counted in time and not in rows."""

import numpy as np
from jaxtyping import Int

from rnnjax._src.data.table.calendar import find_frequency, steps_between
from rnnjax._src.data.table.panel import GAP_STEPS, Panel
from rnnjax._src.data.table.timetable import fit_timetable, season_of_timetable

_RECURRING_SHARE = 0.7  # of the gaps, that follow the one before after the same number of rows
_LONGEST_GAP = 10**9


def time_slots(panel: Panel) -> Int[np.ndarray, " rows"] | None:
    """Returns the steps from each series' first row, or None if the rows themselves count them.

    Rows count the steps if there are no gaps, or if the gaps recur as nights and weekends do.
    """
    times = panel.longest_times()
    steps = np.r_[1, steps_between(panel.times, find_frequency(times))]
    steps[panel.borders[:-1]] = 1
    after_gaps = np.flatnonzero(steps > GAP_STEPS)
    if not len(after_gaps) or season_of_timetable(fit_timetable(times)):
        return None
    _, alike = np.unique(np.diff(after_gaps), return_counts=True)
    if len(after_gaps) > 3 and alike.max() >= _RECURRING_SHARE * alike.sum():
        return None
    slots = np.cumsum(np.round(steps.clip(0, _LONGEST_GAP)).astype(np.int64))
    return slots - np.repeat(slots[panel.borders[:-1]], panel.lengths)
