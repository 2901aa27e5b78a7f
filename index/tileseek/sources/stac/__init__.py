"""Sources from STAC catalogs and APIs."""
