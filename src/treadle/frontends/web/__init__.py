"""`treadle web`: one private page to watch, answer, review and undo. The HTML export shares its rendering."""
