"""Where the work runs: the choices that depend on the hardware, and the spreading of problems."""
