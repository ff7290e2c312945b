"""Image files to pixels: sniff the format, try its decoders in order, convert."""
