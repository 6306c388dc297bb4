"""The inspector: a page that compares two plans of one equation. Its files are in `../static`."""
