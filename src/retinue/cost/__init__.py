"""Prices, the budget guard, the estimator and the fan-out verdict."""
