"""Predictors: the wrapped model, its booster adapters, and the auxiliary models beside it."""
