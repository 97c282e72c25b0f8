"""The backward pass of wide heads, in which dS goes through a workspace: all but its loads and matmuls."""
