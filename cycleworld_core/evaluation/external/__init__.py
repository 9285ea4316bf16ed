"""The paper's outside scorers: VBench, VideoPhy-2 and PACE."""
