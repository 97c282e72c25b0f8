"""All of a pass but its loads and matmuls, which each architecture adds."""
