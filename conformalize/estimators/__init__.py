"""The scikit-learn estimators, which put the five parts together."""
