"""Extracts the text of HTML, PDF, Word, e-book and spreadsheet files, in a process of its own."""
