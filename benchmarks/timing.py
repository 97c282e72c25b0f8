"""The clocks, which the benchmark shares with the tuner."""

from pallas_flash.tuning.timing import Clock, Timing, kernel_times, wall_times

__all__ = ["Clock", "Timing", "kernel_times", "wall_times"]
