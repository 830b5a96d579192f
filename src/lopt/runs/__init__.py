"""Carries out a run on the host: its loop, its folder, its checkpoints, and several processes."""
