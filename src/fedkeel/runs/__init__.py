"""An experiment from its file to its run folder."""
