import sys

from cycleworld_app.cli import main

sys.exit(main())
