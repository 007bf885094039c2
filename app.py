"""What a Space and `python app.py` run. `python app.py --help` lists the settings."""

import sys

import chatspace
from chatspace.cli import errors_as_exit, settings_from

with errors_as_exit():
    settings = settings_from(sys.argv[1:] if __name__ == "__main__" else [])
    app = chatspace.App(**settings)
    demo = app.demo
    if __name__ == "__main__":
        app.launch()
