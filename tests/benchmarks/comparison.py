"""One row of the speed table. Its two sides are prepared lazily, so either can run without the other."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.benchmarks.harness import time_interleaved


@dataclass
class Comparison:
    name: str
    prepare: Callable  # returns the function to time
    baseline_name: str
    prepare_baseline: Callable
    target: str
    repeats: int = 5
    budget: float = 4.0
    verify: Callable | None = None  # receives the library's result and the baseline's

    def measure(self):
        """(name, baseline name, baseline seconds, library seconds, target)"""
        run_baseline, run = self.prepare_baseline(), self.prepare()
        if self.verify:
            self.verify(run(), run_baseline())
        durations = time_interleaved(run_baseline, run, repeats=self.repeats, budget=self.budget)
        return self.name, self.baseline_name, *durations, self.target
