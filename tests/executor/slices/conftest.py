from tests.clusters import cluster  # noqa: F401
