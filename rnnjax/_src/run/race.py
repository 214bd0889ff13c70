"""Timing candidates against each other within a budget. The clock and the measuring are passed in."""

import dataclasses
from collections.abc import Callable, Sequence

from rnnjax._src.run.plan import Plan

BUDGET_SHARE = 0.05  # of the run's time
MARGIN = 0.95  # a later candidate must win by more than timing noise


@dataclasses.dataclass
class Race:
    """`measure` gives a plan's seconds per step, or None if it cannot run. `trial_guess` is what that will cost."""

    steps: int
    measure: Callable[[Plan], float | None]
    trial_guess: Callable[[Plan], float]
    clock: Callable[[], float]
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    untimed: int = 0

    def _time(self, plan: Plan) -> float | None:
        if (taken := self.measure(plan)) is not None:
            self.seconds[plan.label] = taken
        return taken

    def run(self, candidates: Sequence[Plan]) -> Plan:
        """The first candidate is the rule's, and wins ties."""
        best, began = candidates[0], self.clock()
        fastest = self._time(best)
        if fastest is None:
            return best
        dearest = self.clock() - began
        for at, plan in enumerate(candidates[1:], 1):
            start = self.clock()
            # Twice the dearest trial so far: the next candidate may well be slower than any before it.
            if start - began + max(2 * dearest, self.trial_guess(plan)) > BUDGET_SHARE * self.steps * fastest:
                self.untimed = len(candidates) - at
                break
            taken = self._time(plan)
            dearest = max(dearest, self.clock() - start)
            if taken is not None and taken < MARGIN * fastest:
                best, fastest = plan, taken
        return best

    def against(self, best: Plan, rival: Plan, best_guess: float, rival_guess: float) -> Plan:
        """Another device is tried when the time that it promises to save would repay the trial."""
        promised = self.steps * (self.seconds.get(best.label, best_guess) - rival_guess)
        if promised <= self.trial_guess(rival):
            return best
        ours, theirs = self.seconds.get(best.label) or self._time(best), self._time(rival)
        return rival if theirs is not None and ours is not None and theirs < MARGIN * ours else best
