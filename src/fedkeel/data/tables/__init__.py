"""Spreadsheets: from files to cells, to typed columns, to summaries, to a model's rows."""
