"""What runs in worker processes: the benches of the suites that have their own, and how one is started."""
