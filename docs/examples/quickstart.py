"""Compare conformal methods, monitor the best one on a stream that shifts, and log it all to mlflow.

python docs/examples/quickstart.py                        # scikit-learn's diabetes and breast cancer data
python docs/examples/quickstart.py houses.csv price       # your own CSV or Parquet file, and its target column
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # nothing here needs the network
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")

import conformalize_mlflow
import mlflow
import numpy as np
import polars as pl
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from conformalize import ExchangeabilityMonitor, conformal_model, evaluate, predict_frame

MAX_ROWS = 20_000
MIN_ROWS = 200
MAX_INTEGER_CLASSES = 20
NULL_VALUES = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL"]
NUMBER_OR_DATE_PATTERN = r"^[^\pL]*\d[^\pL]*$"  # digits and no letters, as in "$1,200" or "01/02/2024"


def load_example_data():
    diabetes, cancer = load_diabetes(scaled=False), load_breast_cancer()
    yield pl.DataFrame(diabetes.data, diabetes.feature_names), pl.Series("progression", diabetes.target)
    yield pl.DataFrame(cancer.data, list(cancer.feature_names)), pl.Series("tumour", cancer.target_names[cancer.target])


def read_file(path, target, separator=",", decimal_comma=False):
    try:
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            frame = pl.read_csv(
                path,
                separator="\t" if path.suffix.lower() == ".tsv" else separator,
                decimal_comma=decimal_comma,
                null_values=NULL_VALUES,
                infer_schema_length=None,
                glob=False,
            )
        else:
            frame = pl.read_parquet(path, glob=False)
    except pl.exceptions.PolarsError as error:
        raise SystemExit(
            f"Cannot read {path}: {str(error).splitlines()[0]}\nIt must be Parquet, or a UTF-8 .csv file with the "
            f"column names in its first line and {separator!r} between fields (see --separator)."
        ) from None
    frame = frame.rename(str.strip)
    if target not in frame.columns:
        raise SystemExit(
            f"The target must be a column of {path}, got {target!r}. The columns are {frame.columns}. A CSV file must "
            f"be UTF-8, with the names in its first line, separated by {separator!r} (see --separator)."
        )
    frame = pl.DataFrame([parse_text_column(column, is_target=column.name == target) for column in frame])
    y = frame[target]
    frame = frame.filter(y.is_finite() if y.dtype.is_float() else y.is_not_null())
    if len(frame) < MIN_ROWS:
        raise SystemExit(f"This example requires {MIN_ROWS} rows with a target, and {path} has {len(frame)}.")
    X = pl.DataFrame([column for column in frame if column.name != target and column.count()])
    print(f"Text columns, which are used as categories: {[column.name for column in X if column.dtype == pl.String]}")
    return X, frame[target]


def parse_text_column(column, is_target):
    """Convert text that holds only numbers or ISO dates. Other spellings are ambiguous, so they are reported."""
    if column.dtype != pl.String:
        return column
    text = column.str.strip_chars().replace("", None)
    parsed_columns = [
        text.cast(pl.Int64, strict=False),
        text.cast(pl.Float64, strict=False),
        text.str.to_date("%F", strict=False),
        text.str.replace("T", " ").str.to_datetime("%F %T%.f", strict=False),
        text.str.replace("T", " ").str.to_datetime("%F %T%.f%#z", strict=False),
    ]
    parsed = min(parsed_columns, key=pl.Series.null_count)
    unparsed_indices = (parsed.is_null() & text.is_not_null()).arg_true()
    if unparsed_indices.is_empty():
        return parsed
    if text.str.contains(NUMBER_OR_DATE_PATTERN).mean() > 0.5:
        index = unparsed_indices[0]
        problem = (
            f"Column {column.name!r} has {text[index]!r} in row {index + 1}, which is no plain number or ISO date."
        )
        if is_target and text.n_unique() > MAX_INTEGER_CLASSES:
            raise SystemExit(f"{problem} Correct the file, or see --decimal-comma.")
        print(f"{problem} The column is used as categories (see --decimal-comma).")
    return text


def is_regression(y):
    return y.dtype.is_numeric() and y.n_unique() > (MAX_INTEGER_CLASSES if y.dtype.is_integer() else 2)


def build_models(X, y):
    numeric_names = X.select(pl.selectors.numeric()).columns
    scaler = make_column_transformer((StandardScaler(), numeric_names), remainder="passthrough")
    size_params = {} if len(X) > 2_000 else {"num_leaves": 4, "n_estimators": 40}
    booster_class = LGBMRegressor if is_regression(y) else LGBMClassifier
    booster = booster_class(reg_lambda=1, n_jobs=1, verbose=-1, **size_params)
    pipeline = make_pipeline(scaler.set_output(transform="polars"), booster)  # LightGBM takes text and dates unchanged

    methods = ["inductive", "cv+", "cqr"] if is_regression(y) else ["inductive", "aps", "raps"]
    models = {method: conformal_model(pipeline, method, coverage=0.9, random_state=0) for method in methods}
    if is_regression(y):
        # Jackknife+ would refit LightGBM once for each row. For Ridge without a Pipeline it has a closed form.
        encoder = make_column_transformer(
            (make_pipeline(SimpleImputer(), StandardScaler()), numeric_names),
            (
                OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=20, sparse_output=False),
                X.select(pl.selectors.string(include_categorical=True) | pl.selectors.enum()).columns,
            ),
        )
        models["jackknife+ (ridge)"] = make_pipeline(encoder, conformal_model(Ridge(), "jackknife+"))
    return models


def shift_distribution(X, y):
    """Shift one input by two standard deviations, and likewise a numeric target. Shuffle class labels."""
    X = X.with_columns(column + 2 * column.std() for column in X.select(pl.selectors.numeric())[:, :1])
    return X, y + 2 * y.std() if is_regression(y) else y.shuffle(seed=0)


def run_workflow(X, y):
    # Shuffled, so that the only shift in the stream is the one that is injected below.
    indices = np.random.default_rng(0).permutation(len(X))[:MAX_ROWS]
    print(f"\n== {y.name}, from {X.width} columns and {len(indices):,} of {len(X):,} rows ==\n")
    partitions = np.split(indices, [len(indices) * 6 // 10, len(indices) * 8 // 10])
    (X_train, y_train), first_batch, second_batch = ((X[partition], y[partition]) for partition in partitions)

    models = build_models(X, y)
    evaluation = evaluate(models, X_train, y_train)
    print(evaluation)
    conformalize_mlflow.log_evaluation(evaluation)

    # A leave-one-out method has no held-out errors for the monitor to start from.
    candidates = evaluation.summary.filter(~pl.col("model").str.starts_with("jackknife"))
    best_name = candidates.sort("shortfall", "interval_score" if is_regression(y) else "mean_set_size")["model"][0]
    model = models[best_name].fit(X_train, y_train)
    conformalize_mlflow.log_model(model, name="model", input_example=X_train, example_rows=0)
    predictions = predict_frame(model, first_batch[0].head(3))
    print(f"\nThe best method with LightGBM is {best_name}. Its predictions for three new rows:\n{predictions}\n")

    monitor = ExchangeabilityMonitor(model, reference=X_train, random_state=0)
    for title, batch in {"unshifted rows": first_batch, "shifted rows": shift_distribution(*second_batch)}.items():
        monitor.update(*batch)
        conformalize_mlflow.log_monitor(monitor)
        print(f"After {len(batch[1]):,} {title}, recent coverage is {monitor.recent_coverage:.1%}.")
        print(*monitor.alarms.values() or ["No alarm."], sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help=f"CSV or Parquet; up to {MAX_ROWS:,} rows are used")
    parser.add_argument("target", nargs="?", help="the column to predict")
    parser.add_argument("--separator", default=",", help="the character between the fields of a CSV file")
    parser.add_argument("--decimal-comma", action="store_true", help="read 1,5 in a CSV file as 1.5")
    arguments = parser.parse_args()
    if len(arguments.separator.encode()) != 1:
        parser.error(f"--separator must be one ASCII character, got {arguments.separator!r}.")
    if arguments.file is None:
        datasets = load_example_data()
    elif arguments.file.is_file():
        datasets = [read_file(arguments.file, arguments.target, arguments.separator, arguments.decimal_comma)]
    else:
        parser.error(f"There is no file {arguments.file}.")

    tracking_uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    mlflow.set_tracking_uri(tracking_uri)
    mlflow.set_experiment("conformalize quickstart")
    run_urls = []
    for X, y in datasets:
        with mlflow.start_run(run_name=y.name) as run:
            run_workflow(X, y)
        run_urls.append(f"http://127.0.0.1:5000/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}")
    command = shlex.join([sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", tracking_uri])
    print(f"\nTo view the runs in mlflow, run\n  {command}\nand open", *run_urls, sep="\n  ")


if __name__ == "__main__":
    main()
