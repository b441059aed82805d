"""HTTP: routes, the life of a request, access and the dashboard."""
