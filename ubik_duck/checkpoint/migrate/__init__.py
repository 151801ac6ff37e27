"""Reads the formats that earlier releases stored, in the terms of the present one."""
