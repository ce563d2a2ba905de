"""`python -m kohaku_ir` is the `kohaku-ir` command."""

import sys

from kohaku_ir.cli import main

sys.exit(main())
