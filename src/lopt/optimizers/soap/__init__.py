"""SOAP: Adam in the `eigenbases` of a matrix's gradient, as a `transformation` for optax."""
