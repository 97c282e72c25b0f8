"""Heads whose sums crowd the registers: forward above 256, and backward in two passes above 128."""
