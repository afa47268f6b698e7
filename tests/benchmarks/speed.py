"""Every speed and memory figure: `python -m tests.benchmarks.speed [PART ...]`, on an idle machine."""

import argparse
import importlib
import os

from tests.benchmarks.harness import print_table

COMPARISON_MODULES = ("peer_speed", "overhead", "online_speed", "monitor_speed", "tracking_speed")
TABLE_MODULES = ("interface_speed", "growth")


def format_comparisons(parts):
    for part in parts:
        for name, baseline_name, baseline_seconds, library_seconds, target in importlib.import_module(
            f"tests.benchmarks.{part}"
        ).measure_rows():
            speedup = baseline_seconds / library_seconds
            yield (
                name,
                baseline_name,
                baseline_seconds,
                library_seconds,
                f"{speedup:,.0f}x" if speedup >= 10 else f"{speedup:.2f}x",
                target,
            )


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(COMPARISON_MODULES + TABLE_MODULES)}; by default all"
    )
    selected_parts = parser.parse_args().parts or COMPARISON_MODULES + TABLE_MODULES
    header = ["work", "beside", "their seconds", "our seconds", "speed-up", "target"]
    print_table(header, format_comparisons(part for part in selected_parts if part not in TABLE_MODULES))
    for part in selected_parts:
        if part in TABLE_MODULES:
            importlib.import_module(f"tests.benchmarks.{part}").main()
