"""64-bit Windows 10 and later."""
