"""Rows that cross links between network namespaces, or count what would."""
