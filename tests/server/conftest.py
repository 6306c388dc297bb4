from tests.serving import client, server, start_server

__all__ = ["client", "server", "start_server"]
