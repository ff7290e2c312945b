"""The last steps of a batch: pinned memory, and then the device."""
