"""Optional tables of an experiment that change the round. A new one is one file here."""
