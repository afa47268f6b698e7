"""Check that the tests catch every off-by-one and comparison mutant of the rank and of each rule.

Run `python -m tests.validity.mutations`, optionally with parts of module or function names, as in `plus`.

A forked worker collects the tests once and runs every mutant in place, since polars' thread pool does not survive a
fork for each mutant. A mutant runs only the tests that reach its line, the fastest first, up to the first failure.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest

from tests.validity.mutants import get_source_path, install_mutant, list_mutants

TESTS_DIRECTORY = Path(__file__).parents[1]
EQUIVALENT_MUTANTS_PATH = Path(__file__).with_name("equivalent_mutants.txt")
_TEST_TIMEOUT_SECONDS = 60  # of CPU time; a mutant that loops forever counts as caught
_RULE_MODULES = ["sorted_scores", "split", "plus", "minmax", "selection", "thresholds", "distributions"]


class Suite(NamedTuple):
    modules: list[str]
    test_paths: list[str]
    test_filter: str
    functions: tuple[str, ...] = ()  # empty for all
    is_compiled: bool = True  # kernels can be mutated only while numba interprets them


SUITES = [
    Suite(
        ["conformalize.data.ranks", *(f"conformalize.rules.{name}" for name in _RULE_MODULES)],
        ["data/test_ranks.py", "rules", "estimators/test_weights.py", "estimators/test_class_coverage.py"],
        "not (large_input or estimate_ratio or raps_tuned or nominal_rate or simulated or venn_abers or outliers)",
    ),
    Suite(
        ["conformalize.kernels.control"],
        ["estimators/test_online.py", "rules/test_boundaries.py"],
        "enbpi_equal_reference_loop or count_misses",
        functions=("count_misses", "_shift_quantile"),
        is_compiled=False,
    ),
]


class Profile(NamedTuple):
    seconds: float
    lines: set[tuple[str, int]]


class Worker:
    """A pytest plugin that replaces the test loop by one that serves the parent process."""

    def __init__(self, suite, connection, profiles):
        self.paths = set(map(get_source_path, suite.modules))
        self.connection, self.profiles, self.has_failed, self.failure_counts = connection, profiles, False, Counter()

    def pytest_sessionstart(self):
        hypothesis.settings.register_profile(
            "without_shrinking", hypothesis.settings(), phases=["explicit", "generate"]
        )
        hypothesis.settings.load_profile("without_shrinking")

    def pytest_runtest_logreport(self, report):
        self.has_failed |= report.failed

    def pytest_runtestloop(self, session):
        assert not session.testsfailed, "Collection failed."
        self.profiles = self.profiles or {item.nodeid: self.profile_test(item) for item in session.items}
        self.connection.send(self.profiles)
        while (mutant := self.connection.recv()) is not None:
            self.connection.send(self.check_mutant(mutant, session.items))
        return True

    def run_test(self, item):
        """Whether the test passes."""
        self.has_failed = False
        signal.setitimer(signal.ITIMER_PROF, _TEST_TIMEOUT_SECONDS)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        return not self.has_failed

    def profile_test(self, item):
        lines, monitoring, tool = set(), sys.monitoring, sys.monitoring.COVERAGE_ID

        def record_line(code, line):
            if code.co_filename in self.paths:
                lines.add((code.co_filename, line))
            return monitoring.DISABLE

        monitoring.use_tool_id(tool, __name__)
        monitoring.register_callback(tool, monitoring.events.LINE, record_line)
        monitoring.set_events(tool, monitoring.events.LINE)
        monitoring.restart_events()
        start = time.process_time()
        has_passed = self.run_test(item)
        monitoring.free_tool_id(tool)
        if not has_passed:
            print(f"{item.nodeid} fails without a mutation, so it is not used.", file=sys.stderr)
            lines.clear()
        return Profile(time.process_time() - start, lines)

    def check_mutant(self, mutant, items):
        """Whether a test fails with the mutant."""
        location = (get_source_path(mutant.module), mutant.line)
        items = [item for item in items if location in self.profiles[item.nodeid].lines]
        items.sort(key=lambda item: self.profiles[item.nodeid].seconds / (1 + 10 * self.failure_counts[item]))
        with install_mutant(mutant):
            failed_item = next((item for item in items if not self.run_test(item)), None)
        assert failed_item is None or self.run_test(failed_item), "The failure is not caused by the mutant."
        self.failure_counts[failed_item] += 1
        return failed_item is not None


def serve_mutants(suite, connection, profiles):
    os.environ["NUMBA_DISABLE_JIT"] = "0" if suite.is_compiled else "1"
    paths = [str(TESTS_DIRECTORY / path) for path in suite.test_paths]
    options = ["-k", suite.test_filter, "--tb=native", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    with open(os.devnull, "w") as sys.stdout:
        exit_code = pytest.main([*paths, *options], [Worker(suite, connection, profiles)])
    sys.exit(exit_code == pytest.ExitCode.INTERNAL_ERROR)


def iter_outcomes(suite, mutants):
    """Each mutant, and whether it was caught. A worker that a mutant crashes or hangs is replaced."""
    context, pending, profiles = multiprocessing.get_context("fork"), mutants[::-1], None
    while pending:
        connection, worker_connection = context.Pipe()
        process = context.Process(target=serve_mutants, args=(suite, worker_connection, profiles), daemon=True)
        process.start()
        worker_connection.close()
        try:
            profiles = connection.recv()
        except EOFError:
            sys.exit(f"The tests in {suite.test_paths} could not be collected. Run them with pytest.")
        try:
            while pending:
                connection.send(pending[-1])
                is_caught = connection.recv()
                yield pending.pop(), is_caught
            connection.send(None)
        except EOFError:
            process.join()
            if process.exitcode >= 0:  # not a signal
                raise RuntimeError(f"The worker could not run {pending[-1]}.") from None
            yield pending.pop(), True
        process.join()


def run_mutations(words):
    """Print the counts and each surviving mutant, and return the number of survivors."""
    equivalent = set(EQUIVALENT_MUTANTS_PATH.read_text(encoding="utf-8").splitlines())
    counts = Counter(caught=0, equivalent=0, survived=0)
    for suite in SUITES:
        mutants = [mutant for module in suite.modules for mutant in list_mutants(module)]
        if words:
            mutants = [mutant for mutant in mutants if any(word in mutant.module + mutant.function for word in words)]
        mutants = [mutant for mutant in mutants if not suite.functions or mutant.function in suite.functions]
        candidates = [mutant for mutant in mutants if str(mutant) not in equivalent]
        counts["equivalent"] += len(mutants) - len(candidates)
        for mutant, is_caught in iter_outcomes(suite, candidates):
            counts["caught" if is_caught else "survived"] += 1
            if not is_caught:
                print(f"SURVIVED {mutant.module}:{mutant.line} {mutant}", flush=True)
    print(f"{counts.total()} mutants:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return counts["survived"]


if __name__ == "__main__":
    sys.exit(run_mutations(sys.argv[1:]) > 0)
