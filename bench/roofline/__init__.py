"""Whole-launch counts from the kernels' machine code, and a roofline model built on them. Nothing is timed."""
