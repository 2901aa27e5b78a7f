"""The routes, in one module for each OpenAPI tag."""
