"""Prediction and exact calibration on Spark frames. Executors need conformalize and the model's own packages."""

from conformalize_spark.calibration import calibrate
from conformalize_spark.prediction import predict

__all__ = ["calibrate", "predict"]
