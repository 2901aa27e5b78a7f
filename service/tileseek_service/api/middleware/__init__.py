"""ASGI middleware. `app.create_app` sets their order."""
