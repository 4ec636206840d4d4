"""Real federations: a server and its sites over gRPC, with mutual TLS."""
