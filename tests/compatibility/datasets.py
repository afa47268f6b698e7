"""Seeded data for the recorded outputs. Any change to the generated values invalidates those recordings."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse

CLASS_NAMES = ["low", "middle", "high", "top"]


def generate_columns(row_count, start):
    """Generate the raw columns of the rows from index `start`, with NumPy's version-stable legacy generator."""
    generator, index = np.random.RandomState(start), np.arange(start, start + row_count)
    a, b, noise = generator.uniform(-1, 1, (3, row_count)).round(6)
    city_codes = generator.randint(3, size=row_count)
    return {
        "index": index,
        "a": a,
        "b": b,
        "side": (b > 0).astype(np.int64),
        "city": np.array(["Oslo", "Rome", "Lima"])[city_codes].tolist(),
        "grade": [["good", "poor", None][code] for code in generator.randint(3, size=row_count)],
        "rooms": [[1, 2, 3, None][code] for code in generator.randint(4, size=row_count)],
        "sold": np.datetime64("2024-01-01", "us") + index * np.timedelta64(1, "h"),
        "y": 9 + 2 * a + a * a + 0.5 * city_codes + noise * (1.1 + b),
    }


def build_mixed_pandas(columns):
    return pd.DataFrame(
        {
            "a": columns["a"],
            "b": pd.array(columns["b"], dtype="Float64"),
            "city": columns["city"],
            "grade": pd.Categorical(columns["grade"], categories=["poor", "good"], ordered=True),
            "rooms": pd.array(columns["rooms"], dtype="Int64"),
            "side": pd.array(columns["side"] > 0, dtype="boolean"),
            "floor": pd.Categorical(columns["index"] % 2, categories=[0, 1]),
            "sold": columns["sold"],
        },
        index=columns["index"] + 7,
    )


def build_mixed_polars(columns):
    frame = pl.DataFrame({name: columns[name] for name in ("a", "b", "city", "grade", "rooms", "side", "sold")})
    return frame.with_columns(
        pl.col("grade").cast(pl.Enum(["poor", "good"])),
        pl.col("side").cast(pl.Boolean),
        region=pl.col("city").cast(pl.Categorical),
        day=pl.col("sold").dt.date(),
        fee=pl.Series([Decimal(int(index % 5)) / 4 for index in columns["index"]], dtype=pl.Decimal(6, 2)),
    )


def build_features(container, columns):
    numeric = {name: columns[name] for name in ("a", "b", "side")}
    matrix = np.column_stack(list(numeric.values()))
    builders = {
        "array": lambda: matrix,
        "sparse": lambda: sparse.csr_array(matrix),
        "documents": lambda: [f"{city} {grade}" for city, grade in zip(columns["city"], columns["grade"], strict=True)],
        "polars": lambda: pl.DataFrame(numeric),
        "polars_text": lambda: pl.DataFrame(numeric | {name: columns[name] for name in ("city", "grade")}),
        "polars_mixed": lambda: build_mixed_polars(columns),
        "polars_panel": lambda: pl.DataFrame(numeric | {"city": columns["city"], "sold": columns["sold"]}),
        "pandas": lambda: pd.DataFrame(numeric),
        "pandas_integer_names": lambda: pd.DataFrame(matrix, columns=[10, 20, 30]),
        "pandas_category": lambda: pd.DataFrame(numeric | {"city": pd.Categorical(columns["city"])}),
        "pandas_mixed": lambda: build_mixed_pandas(columns),
    }
    return builders[container]()


def build_target(target, columns):
    y = columns["y"]
    codes = np.digitize(y, [8.7, 9.8, 11])
    labels = np.array(CLASS_NAMES)[codes]
    builders = {
        "number": lambda: y,
        "two_numbers": lambda: np.column_stack([y, y * y]),
        "named_numbers": lambda: pl.DataFrame({"price": y, "tax": y * y}),
        "text_label": lambda: labels,
        "integer_label": lambda: 10 * codes,
        "boolean_label": lambda: codes > 1,
        "enum_label": lambda: pl.Series(labels, dtype=pl.Enum(CLASS_NAMES)),
        "category_label": lambda: pd.Series(pd.Categorical(labels, categories=CLASS_NAMES)),
    }
    return builders[target]()


def generate_dataset(container, target, row_count, start=0):
    """Return `(X, y)`. `container` is a key of `build_features`, and `target` is a key of `build_target`."""
    columns = generate_columns(row_count, start)
    return build_features(container, columns), build_target(target, columns)
