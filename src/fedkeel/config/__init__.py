"""An experiment: its tables, how they are parsed, and which settings conflict."""
