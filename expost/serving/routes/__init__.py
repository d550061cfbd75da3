"""The HTTP routes, as FastAPI routers."""
