"""The suites. Each is a module whose docstring is its help, and which has:

COLUMNS            those of its CSV
add_flags(parser)  its own flags
measure(args)      yields rows, from `contest`
summary(rows)      tables by title, if the rows themselves are too many to read
DEVICES            if it doesn't run on both "cuda" and "cpu"
"""

import importlib
import pkgutil

SUITES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}
