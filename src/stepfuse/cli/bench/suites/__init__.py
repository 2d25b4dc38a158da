"""One module for each suite of `catalog.SUITES`. Its `run(settings)` returns its tables."""
