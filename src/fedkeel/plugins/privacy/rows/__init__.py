"""DP-SGD at each client. A unit is what it hides: one row, or with `data.subject` all the rows of one subject."""
