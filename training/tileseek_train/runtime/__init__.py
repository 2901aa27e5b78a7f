"""Infrastructure for the other layers: devices, process groups, progress bars, caching and configuration."""
