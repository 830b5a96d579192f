"""K-FAC's step: from the curvature and the gradient to an update."""
