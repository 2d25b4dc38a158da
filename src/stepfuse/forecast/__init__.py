"""Forecasts the peak memory of training, with no weights allocated."""
