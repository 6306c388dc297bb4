from tests.clusters import cluster
from tests.serving import client, server, start_server

__all__ = ["client", "cluster", "server", "start_server"]
