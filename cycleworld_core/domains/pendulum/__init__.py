"""A frictionless pendulum, as arrays of states."""
