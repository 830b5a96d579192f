"""Results, and the tables, plots and HTML page that show them. Nothing here imports JAX."""
