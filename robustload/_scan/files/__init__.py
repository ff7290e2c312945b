"""Decode the images and masks of a scan, and find what they show, alone and together."""
