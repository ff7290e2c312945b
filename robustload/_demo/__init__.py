"""What `robustload demo` trains on, and its run of the same data through torch's loader."""
