"""What the manual needs beside MkDocs. `python -m tools.manual` brings its outputs up to date."""
