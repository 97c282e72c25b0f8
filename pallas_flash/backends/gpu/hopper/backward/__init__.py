"""The one-pass backward kernel. Read `warpgroup` first: it has the five matmuls of a step."""
