"""python -m mc2emu"""

import sys

from mc2emu.cli._main import main

sys.exit(main())
