"""Request and response bodies.

Requests are pydantic models. Responses are typed dictionaries, which give the OpenAPI schema and
static checks at no cost per request.
"""
