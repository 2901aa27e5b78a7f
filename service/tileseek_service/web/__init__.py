"""The search page and the API's documentation."""
