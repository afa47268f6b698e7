"""Timing, command-line parsing and table output for the benchmarks."""

import argparse
import time
from pathlib import Path

DATA_DIRECTORY_HELP = "a directory with the Parquet files that docs/benchmarks.md lists"


def time_interleaved(*functions, repeats=5, budget=4.0):
    """Each function's minimum time in up to `repeats` rounds. Calls are interleaved, so system load affects all alike.

    A function is skipped once it has used `budget` seconds, but runs twice: its first call includes page faults.
    """
    durations = [[] for _ in functions]
    for _ in range(repeats):
        for function, function_durations in zip(functions, durations, strict=True):
            if len(function_durations) < 2 or sum(function_durations) < budget:
                start = time.perf_counter()
                function()
                function_durations.append(time.perf_counter() - start)
    return [min(function_durations) for function_durations in durations]


def time_call(function, repeats=5, budget=4.0):
    return time_interleaved(function, repeats=repeats, budget=budget)[0]


def parse_data_directory(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=DATA_DIRECTORY_HELP)
    return parser.parse_args().data


def print_table(header, rows):
    """Print a Markdown table, flushing each row."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)
