"""The host side of a run: its loop, folder, checkpoints and reports."""
