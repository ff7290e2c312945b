"""Recognise how a project's files are laid out: its splits, and where the labels of each lie."""
