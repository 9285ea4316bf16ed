"""A camera flies over a small planet, whose whole map is in view and wraps round at the edges."""
