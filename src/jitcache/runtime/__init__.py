"""Load artifacts and launch them: the driver, devices, arrays and `Kernel`."""
