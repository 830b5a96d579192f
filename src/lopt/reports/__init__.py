"""Draws results as tables, plots and an HTML page. It reads no files, and imports no JAX."""
