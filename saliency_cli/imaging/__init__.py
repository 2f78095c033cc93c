"""Pixels in and pixels out."""
