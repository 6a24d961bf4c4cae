"""From a Program's calls to the IR, through one table."""
