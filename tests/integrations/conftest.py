import logging

import pytest

import einfold


@pytest.fixture
def einfold_calls():
    """Gives how many new equations einfold has met, by its logging channel."""
    einfold.release_memory()
    events, logger, handler = [], logging.getLogger("einfold"), logging.Handler()
    handler.emit = lambda record: events.append(record.event)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield lambda: events.count("parsed")
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
