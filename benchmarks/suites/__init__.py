"""What is measured: the cases of each suite, and its table."""
