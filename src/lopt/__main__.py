"""Makes `python -m lopt` the `lopt` command."""

from lopt.cli import main

if __name__ == "__main__":
    main()
