"""Stand-ins for the framework names that would put a plain torch loader in the place of ours.

Each module imports its framework, so none is imported until it is asked for.
"""
