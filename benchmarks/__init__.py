"""Times pallas_flash beside other attention kernels. Run `python -m benchmarks --help`."""

import os

# The figures are those of the built-in tables, whatever has been tuned on this machine.
os.environ["PALLAS_FLASH_TUNING_FILE"] = ""
