"""A learned controller over whitened, orthogonalised momentum."""
