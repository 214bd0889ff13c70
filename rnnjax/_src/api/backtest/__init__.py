"""Predictions from past rows of a table, set beside what came: for `Run.backtest` and for the report."""
