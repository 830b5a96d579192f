"""From TOML files to modules."""
