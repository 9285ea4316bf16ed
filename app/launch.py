"""Start the playground from a checkout or a Space: python app/launch.py [options of `cycleworld app`]."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

if os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true"):
    import spaces  # It must come before torch.

    @spaces.GPU
    def unused() -> None:
        """ZeroGPU starts only an app that declares such a function. The small worlds run on the Space's CPU."""


from cycleworld_app.cli import main

if __name__ == "__main__":
    sys.exit(main(["app", *sys.argv[1:]]))
