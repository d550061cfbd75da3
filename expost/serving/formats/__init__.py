"""Translation between the wire formats and the service's own types."""
