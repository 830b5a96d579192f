"""The outer step, and the plain training of one model. Neither reads or writes a file."""
