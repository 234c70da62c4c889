"""Ideas beyond the paper, one a file."""
