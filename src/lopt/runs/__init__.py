"""The host side of a run: its loop, its folder, its checkpoints, and several hosts."""
