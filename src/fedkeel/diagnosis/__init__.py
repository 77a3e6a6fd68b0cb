"""Why a run fails, and what to change.

`screening` answers from the run folder alone: `past_run` reads it, and `symptoms` and `updates` say what it shows.
`examination` adds `controls`, which a `metric` scores and `costs` keeps within a budget. From them `outliers` and
`causes` make the findings, and `fixing` tries the `remedies`.
"""
