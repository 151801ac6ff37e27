"""Reads the older versions of the stored format as the present one."""
