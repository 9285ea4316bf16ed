"""The networks and the parts that make up a world."""
