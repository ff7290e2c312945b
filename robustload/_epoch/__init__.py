"""One epoch as the main process sees it, and the way back to any place in one."""
