"""A builder of object files that takes no time."""


def build(name):
    return name.encode()
