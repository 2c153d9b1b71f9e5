"""The layers that servers share, on the built-in operators. Nothing here imports a server."""
