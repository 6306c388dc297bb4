"""Facts about the machine that this process runs on."""

import os


def memory_bytes() -> int:
    """The size of main memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
