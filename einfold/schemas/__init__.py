"""What crosses the wire, shared by the server and the client."""
