"""Adapters for LightGBM, XGBoost, CatBoost and histogram gradient boosting."""
