"""Datasets for the usual layouts on disk."""
