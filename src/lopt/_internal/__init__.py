"""Plumbing that the other packages share. None of it is public."""
