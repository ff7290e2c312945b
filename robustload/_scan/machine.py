"""The little that a scan asks of the operating system."""

import sys


def no_core_dumps(_worker: object = None) -> None:
    """Keep a crash from leaving a core file in the working directory, which may be the data's."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


def open_file_limits() -> tuple[int | None, int | None]:
    """The soft and the hard limit on a process's open files, or `None` where there is none."""
    if sys.platform == "win32":
        return None, None
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (None if limit == resource.RLIM_INFINITY else limit for limit in limits)
    return soft, hard
