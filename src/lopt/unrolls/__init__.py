"""Systems that are started, stepped and ended, and the schedules of their lengths."""
