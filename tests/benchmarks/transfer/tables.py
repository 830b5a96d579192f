"""Prints tables in the manual's Markdown."""


def print_table(heading, rows):
    print()
    for row in heading, ["---"] * len(heading), *rows:
        print("|", " | ".join(row), "|")
