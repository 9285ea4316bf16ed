"""The front ends: the web playground, the command line and the notebook widget."""
