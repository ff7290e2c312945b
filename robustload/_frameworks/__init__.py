"""Notice which framework is handling a loader. None of them says so, so the stack is read.

No framework is imported here, and one that is not recognised is treated like the user's own code.
"""
