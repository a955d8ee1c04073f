"""Choosing a layout for the hardware, from estimates of time and memory."""
