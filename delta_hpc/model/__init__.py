"""The two networks and the von Mises distribution."""
