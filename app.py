"""What a Space and `python app.py` run. `python app.py --help` lists the settings."""

import sys

from chatspace.cli import errors_as_exit, server_for

with errors_as_exit():
    server = server_for(sys.argv[1:] if __name__ == "__main__" else [])
    demo = server.demo
    if __name__ == "__main__":
        demo.launch()
