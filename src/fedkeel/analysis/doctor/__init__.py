"""Why a run fails, and what to change.

`screening` answers from the run folder alone. `examination` adds control runs, and `fixing` tries the remedies.
"""
