"""Turns a recipe, which is a TOML file, into the objects of a run, and runs it."""
